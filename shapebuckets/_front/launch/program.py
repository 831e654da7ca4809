"""Runs a file, a module or a string of code as `python` itself would.

`runpy.run_path` does not: it removes `__main__` after the file's last line, while threads and exit
handlers may still need that module to pickle its functions.
"""

import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import NoReturn

# What `python -m` calls. It runs in the existing `__main__`, and gives Python's own errors.
_run_module_as_main = vars(runpy)["_run_module_as_main"]

_argv_of_the_program: list[str] | None = None
_arguments_of_the_launcher: list[str] = []


def launcher_arguments() -> list[str]:
    """`sys.argv[1:]`, unless `pdb` is restarting the launcher with the `sys.argv` that it left."""
    if sys.argv is not _argv_of_the_program:
        _arguments_of_the_launcher[:] = sys.argv[1:]
    return _arguments_of_the_launcher


def run(flag: str | None, target: str, arguments: Sequence[str]) -> None:
    """`flag` is "-m", "-c", or None for a file or a console script."""
    global _argv_of_the_program
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=importlib.machinery.BuiltinImporter)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    if "__mp_main__" in sys.modules:  # `multiprocessing` has been imported, and noted the old one
        sys.modules["__mp_main__"] = main
    target = target if flag else _console_script(target) or target
    sys.argv = _argv_of_the_program = [flag or target, *arguments]
    path = os.path.join(Path.cwd(), target)  # noqa: PTH118  (as in Python, "./" stays)
    try:
        if flag == "-m":
            _run_module_as_main(target)
        elif flag == "-c":
            if not sys.flags.safe_path:
                sys.path[0] = ""
            exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
        elif pkgutil.get_importer(path):  # a directory or a zip file
            sys.path[: not sys.flags.safe_path] = [path]
            _run_module_as_main("__main__", alter_argv=False)
        else:
            if not sys.flags.safe_path:
                sys.path[0] = str(Path(path).resolve().parent)
            exec(_load(path, main), vars(main))
    except BaseException as error:  # the program's own, which Python goes on to report
        if not isinstance(error, SystemExit):
            _report_from(error.__traceback__)
        raise


def _console_script(name: str) -> str | None:
    """The script that a bare name stands for, unless Python could run something of that name.

    This Python's own scripts come before the `PATH`, where another Python may have the same ones.
    """
    if Path(name).name != name or Path(name).is_file() or Path(name, "__main__.py").is_file():
        return None
    script = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if script and not pkgutil.get_importer(script):  # on Windows, a script is a zip file
        with Path(script).open("rb") as file:
            # pip names a Python with a long path on the second line, after `#!/bin/sh`.
            first, second = file.readline(4096), file.readline(4096)
        if not (first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec"))):
            _cannot_run(f"{script!r} is not a Python script")
    return script


def _cannot_run(reason: str) -> NoReturn:
    print(f"{sys.orig_argv[0]}: {reason}", file=sys.stderr)
    raise SystemExit(2)


def _load(path: str, main: ModuleType) -> CodeType:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        _cannot_run(f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}")
    compiled: CodeType | None = pkgutil.read_code(io.BytesIO(content))
    machinery = importlib.machinery
    loader = machinery.SourcelessFileLoader if compiled else machinery.SourceFileLoader
    vars(main).update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    return compiled or compile(content, path, "exec", dont_inherit=True)


def _report_from(traceback: TracebackType | None) -> None:
    """Leave our frames out of the traceback. Python still prints it, and chooses the status."""
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    programs_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _whole: object) -> None:
        sys.excepthook, sys.last_traceback = programs_hook, traceback
        programs_hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = hook
