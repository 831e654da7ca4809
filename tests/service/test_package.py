import os
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest
from helpers import ROOT

from shapebuckets_service import demo, texts
from shapebuckets_service.errors import UserError


def python(*args, cwd, **env):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, unpacked as an installer would."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    # Other test processes write temporary files in `__pycache__`, which vanish in mid-copy.
    ignore = shutil.ignore_patterns(".*", "build", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignore, dirs_exist_ok=True)
    built = python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        wheel.extractall(site)
    return site


def files_in(directory):
    files = (file for file in directory.rglob("*.*") if "__pycache__" not in file.parts)
    return {file.relative_to(directory) for file in files}


def test_the_wheel_holds_the_packages_whole_and_nothing_else(installed):
    assert files_in(installed / "shapebuckets") == files_in(ROOT / "shapebuckets")
    assert files_in(installed / "shapebuckets_service") == files_in(ROOT / "service")
    assert files_in(installed / "pytest_shapebuckets") == files_in(ROOT / "pytest_shapebuckets")
    assert len([*installed.iterdir()]) == 4


def test_the_command_runs_from_the_wheel_and_without_the_extra_says_what_to_install(installed):
    assert "generate" in python("-m", "shapebuckets_service", "--help", cwd=installed).stdout
    bare = python("-S", "-m", "shapebuckets_service", "demo", cwd=installed)
    (line,) = bare.stderr.splitlines()
    assert 'pip install ".[service]"' in line


def test_a_type_checker_sees_the_wrapped_signature(installed, tmp_path):
    program = """
        import shapebuckets as sb

        @sb.bucketed({"x": "n"})
        def called(x: bytes, scale: float = 1.0) -> str: return ""

        class Model:
            @sb.bucketed
            def bare(self, x: bytes) -> int: return 0

        reveal_type((called(b"", scale=2), Model().bare(b""), called.stats().hit_rate))
        called(1)
        Model().bare(1)
    """
    (tmp_path / "user.py").write_text(textwrap.dedent(program))
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-jax.*,numpy.*]\nfollow_imports = skip")
    said = python("-m", "mypy", "user.py", cwd=tmp_path, PYTHONPATH=str(installed)).stdout
    assert "tuple[str, int, float]" in said.replace("builtins.", "")
    assert re.findall(r"user.py:(\d+): error.*\[(.*)\]", said) == [
        ("12", "arg-type"),
        ("13", "arg-type"),
    ]


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "cannot read"), (b" \r\n\n", "has no text"), (b"ok\ncaf\xe9", "line 2, is not UTF-8")],
)
def test_a_bad_text_file_is_named(contents, message, tmp_path):
    if contents is not None:
        (tmp_path / "texts").write_bytes(contents)
    with pytest.raises(UserError, match=message):
        texts.read_lines(tmp_path / "texts")


def test_an_output_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    with pytest.raises(UserError, match="cannot write"):
        demo.run(texts.python_manual(), tmp_path / "absent" / "out.npy")
