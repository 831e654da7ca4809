"""Runs a file or a module as `python` itself would.

`runpy.run_path` does not: it removes `__main__` after the file's last line, while threads and exit
handlers may still need that module to pickle its functions.
"""

import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType, TracebackType

# What `python -m` calls. It runs in the existing `__main__`, and gives Python's own errors.
_run_module_as_main = vars(runpy)["_run_module_as_main"]


def run(target: str, arguments: Sequence[str], is_module: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    sys.argv = ["-m" if is_module else target, *arguments]
    path = os.path.join(Path.cwd(), target)  # noqa: PTH118  (as in Python, "./" stays)
    try:
        if is_module:
            _run_module_as_main(target)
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


def _load(path: str, main: ModuleType) -> CodeType:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        raise SystemExit(2) from None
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
