"""`python -m shapebuckets`, beside plain `python`."""

import os
import py_compile
import socket
import subprocess
import sys
import textwrap

import pytest

US = "-m", "shapebuckets"
SURROUNDINGS = """
    import sys, __main__
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
    print(sorted(globals()), type(__loader__).__name__, vars(__main__) is globals())
    print([name for name in sys.modules if name.startswith(("jax", "numpy", "shapebuckets"))])
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        # Set by the tests' own configuration, and it would hide what a program sets.
        env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, code):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(code))
        return name

    return write


@pytest.mark.parametrize(
    ("flags", "program"),
    [
        ([], ["./app/tool.py", "--report", "--", "-m", "-h"]),
        ([], ["-m", "app.tool", "--watch", "x"]),
        ([], ["-m", "app"]),
        ([], ["app", "x"]),
        ([], ["link.py"]),
        ([], ["tool.pyc"]),
        (["-P"], ["app/tool.py"]),
        (["-P"], ["app"]),
    ],
    ids=" ".join,
)
def test_a_program_sees_what_it_would_under_python(python, write, tmp_path, flags, program):
    write("app/__main__.py", SURROUNDINGS)
    tool = tmp_path / write("app/tool.py", SURROUNDINGS)
    (tmp_path / "link.py").symlink_to(tool)
    py_compile.compile(tool, tmp_path / "tool.pyc")
    expected = python(*flags, *program)
    assert expected[0] == 0
    assert python(*flags, *US, *program) == expected


@pytest.mark.parametrize("program", [["p.py"], ["-m", "p"]], ids=" ".join)
@pytest.mark.parametrize(
    "code",
    [
        "def f(): raise ValueError('no') from KeyError(1)\nf()",
        "import sys; sys.exit(3)",
        "import sys; sys.exit('why')",
        "raise KeyboardInterrupt",
        "def (",
        "import sys, traceback; sys.excepthook = lambda *e: traceback.print_tb(e[2]); 1 / 0",
        None,
    ],
)
def test_a_failure_is_reported_as_python_does(python, write, program, code):
    if code:
        write("p.py", code)
    expected = python(*program)
    assert expected[0] != 0
    assert python(*US, *program) == expected


def test_main_can_be_pickled_by_children_and_at_exit(python, write):
    program = """
        import atexit, multiprocessing, pickle
        def double(x): return 2 * x
        if __name__ == "__main__":
            atexit.register(lambda: print(pickle.loads(pickle.dumps(double))(4)))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
    """
    assert python(*US, write("p.py", program)) == (0, "[2, 4]\n8\n", "")


def test_the_programs_own_settings_take_effect_beside_every_option(python, write, tmp_path):
    program = """
        import importlib.util, os, sys
        assert importlib.util.find_spec("jax").origin
        os.environ["JAX_ENABLE_X64"], os.environ["JAX_PLATFORMS"] = "1", "cpu"
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        os.chdir("..")
        import jax.numpy as jnp, jax
        for n in (2, 5):
            x = jnp.ones(n)
        print(x.dtype, jax.config.jax_platforms, jax.device_count(), type(jax.__loader__).__name__)
        sys.exit(4)
    """
    options = "--watch", "--cache-dir", "cache", "--metrics-port", 0
    status, out, err = python(*US, *options, write("p.py", program))
    assert (status, out) == (4, "float64 cpu 3 SourceFileLoader\n")
    assert "p.py:9: eager" in err
    assert "axis 0 took 2 lengths, from 2 to 5" in err
    assert "/dashboard" in err
    assert [*(tmp_path / "cache").iterdir()]


def test_a_program_may_import_the_library_first_and_then_choose_its_devices(python, write):
    program = """
        from shapebuckets.hosting import Inspector
        import jax, numpy as np, shapebuckets as sb
        jax.config.update("jax_num_cpu_devices", 5)
        print(jax.device_count(), sb.bucketed({"x": "n"})(lambda x: x.sum())(np.ones(3)))
        raise ValueError("the end")
    """
    status, out, err = python("-umshapebuckets", "--report", write("p.py", program))
    assert (status, out) == (1, "5 3.0\n")
    assert "ValueError: the end\nshapebuckets: 1 compile took" in err


def test_a_port_that_is_taken(python, write):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = python(*US, "--metrics-port", port, write("p.py", "import jax"))
    assert status == 1
    assert err.startswith(f"python -m shapebuckets: --metrics-port {port}: ")


def test_a_report_with_no_jax(python, write):
    said = "shapebuckets: JAX was never imported\n"
    assert python(*US, "--report", write("p.py", "")) == (0, "", said)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--report"], "give a FILE to run, or -m MODULE"),
        (["--metrics-port", "70000", "p.py"], "'70000' is not a port"),
        (["--cache-dir", "p.py", "p.py"], "'p.py' is a file"),
        (["--repot", "p.py"], "unrecognized arguments: --repot"),
    ],
)
def test_bad_options(python, write, arguments, said):
    write("p.py", "print('ran')")
    status, out, err = python(*US, *arguments)
    assert (status, out) == (2, "")
    assert said in err
