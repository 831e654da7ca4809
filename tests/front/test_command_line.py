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
    print(sys.argv, sys.path, __name__, __package__, __spec__ and __spec__.name)
    print(globals().get("__file__"))
    print(sorted(globals()), type(__loader__).__name__, vars(__main__) is globals())
    print({"jax", "numpy", "shapebuckets", "multiprocessing"} & {*sys.modules})
"""
# It sets a variable that JAX reads on import, so JAX must not have been imported for it.
PROBE = """
    import os
    def probe(_=None):
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax.numpy as jnp, shapebuckets as sb
        for n in (40, 41, 42):
            jnp.ones(n)
        with sb.no_compiles():
            return str(jnp.ones(43).dtype)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, input=""):
        command = [sys.executable, *map(str, arguments)]
        # Set by the tests' own configuration, and it would hide what a program sets.
        env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        options = {"cwd": tmp_path, "env": env, "input": input, "timeout": 120}
        done = subprocess.run(command, capture_output=True, text=True, **options)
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
        ([], ["-mapp.tool", "-q", "-cx"]),
        ([], ["-c", textwrap.dedent(SURROUNDINGS), "--report", "-m", "x"]),
        (["-P"], ["-c" + textwrap.dedent(SURROUNDINGS)]),
        ([], ["app", "x"]),
        ([], ["link.py"]),
        ([], ["tool.pyc"]),
        (["-P"], ["app/tool.py"]),
        (["-P"], ["app"]),
    ],
    ids=lambda arguments: " ".join(each[:16] for each in arguments),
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


def test_a_console_script_is_found_by_name(python, write, tmp_path, monkeypatch):
    script = tmp_path / write("bin/tool", "#!/usr/bin/env python\n" + textwrap.dedent(SURROUNDINGS))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent))
    write("tool/__init__.py", "")  # a project often has a package of its script's name
    assert python(*US, "tool", "-x") == python(script, "-x")
    assert python(*US, "pytest", "--version")[1].startswith("pytest ")  # it is not on this PATH
    write("pytest", "print('a file comes first')")
    assert python(*US, "pytest")[1] == "a file comes first\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_run_under_the_mode_beside_a_metrics_port(python, write, method):
    program = f"""{PROBE}
    import multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor
    def in_a_child(work):
        with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
            return pool.submit(work).result()
    def with_a_grandchild():
        return "jax" in sys.modules, in_a_child(probe)
    if __name__ == "__main__":
        print(in_a_child(with_a_grandchild))
    """
    with socket.create_server(("127.0.0.1", 0)) as taken:  # a child must not try to serve
        options = "--metrics-port", taken.getsockname()[1]
        assert python(*US, *options, write("p.py", program)) == (0, "(False, 'float64')\n", "")


def test_a_child_has_the_same_options(python, write):
    program = f"""{PROBE}
    import multiprocessing
    def child():
        import shapebuckets as sb
        probe()
        print(sb.compile_report())
    if __name__ == "__main__":
        multiprocessing.get_context("spawn").Process(target=child).start()
    """
    assert "=77" in python(*US, "--buckets", 77, write("p.py", program))[1]


def test_a_child_forked_from_a_serving_process_has_no_port_and_no_held_lock(python, write):
    program = """
        import os, signal, socket, threading, time, warnings
        import jax.numpy as jnp, shapebuckets as sb
        from shapebuckets._observe.dashboard import board

        def slowly(history, report=board.report):
            with ledger.reading():
                is_polling.set(), time.sleep(0.3)
            return report(history)

        from shapebuckets._observe import ledger
        warnings.simplefilter("ignore")
        server, is_polling, board.report = sb.serve_metrics(0), threading.Event(), slowly
        with socket.create_connection(("127.0.0.1", server.port)) as poll:
            poll.sendall(b"GET /dashboard/data HTTP/1.0\\r\\n\\r\\n")
            is_polling.wait()
            parent_has_closed, tell = os.pipe()
            if not os.fork():
                signal.alarm(60)
                os.read(parent_has_closed, 1)
                socket.create_server(("127.0.0.1", server.port)).close()
                print(jnp.ones(3).sum(), flush=True)
                os._exit(0)
            server.close(), os.write(tell, b"."), os.wait()
    """
    assert python(write("p.py", program))[:2] == (0, "3.0\n")


@pytest.mark.parametrize("tool", [["cProfile"], ["pdb"], ["coverage", "run"]], ids=" ".join)
def test_it_runs_under_a_tool(python, write, tool):
    program = write("p.py", f"{PROBE}\n    print(probe())")
    options = "--report", "--metrics-port", 0
    status, out, err = python("-m", *tool, *US, *options, program, input="c\nc\nq\n")
    assert (status, out.count("float64\n")) == (0, 2 if tool == ["pdb"] else 1), out + err
    assert (err.count("/dashboard"), err.count("p.py:7")) == (1, 1), err
    if tool[0] == "coverage":
        assert "100%" in python("-m", "coverage", "report", program)[1]


@pytest.mark.parametrize("xdist", [[], ["-n", 1]], ids=["alone", "xdist"])
def test_the_pytest_flag(python, write, xdist):
    write("test_it.py", f"{PROBE}\n    def test_it(): assert probe() == 'float64'")
    status, out, _ = python("-m", "pytest", "--shapebuckets", *xdist)
    assert (status, "1 passed" in out) == (0, True), out


def test_without_its_flag_the_plugin_imports_nothing(python, write):
    test = """
        import sys
        def test_it():
            assert {"jax", "shapebuckets", "pytest_shapebuckets"} & {*sys.modules} == {
                "pytest_shapebuckets"
            }
    """
    status, out, _ = python("-m", "pytest", write("test_it.py", test))
    assert status == 0, out


def test_the_mode_starts_even_if_pytest_is_what_loads_the_library(python, write):
    """pytest rewrites each package that was installed with a plugin, and so finds it first."""
    write("conftest.py", "import pytest; pytest.register_assert_rewrite('shapebuckets')")
    write("test_it.py", f"{PROBE}\n    def test_it(): assert probe() == 'float64'")
    status, out, _ = python(*US, "pytest", "-o", "filterwarnings=error")
    assert status == 0, out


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
        (["--report"], "give a FILE or a SCRIPT to run, -m MODULE or -c CODE"),
        (["-c"], "give a FILE"),
        (["sh"], "sh' is not a Python script"),
        (["no-such-script"], "can't open file"),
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
