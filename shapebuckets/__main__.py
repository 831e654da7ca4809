"""`python -m shapebuckets [OPTIONS] FILE ARGS...`, or `-m MODULE ARGS...`."""

import argparse
import atexit
import os
import sys
from pathlib import Path

from ._front.launch.imports import when_jax_is_imported
from ._front.launch.program import run

_COMMAND = "python -m shapebuckets"
_CACHE_VARIABLE = "SHAPEBUCKETS_CACHE_DIR"


def main() -> None:
    options = _parse(sys.argv[1:])
    if options.report or options.watch:
        atexit.register(_print_report, os.getpid())  # first in, so after the program's handlers
    when_jax_is_imported(lambda: _start(options))
    run(options.program[0], options.program[1:], options.is_module)


def _start(options: argparse.Namespace) -> None:
    """This runs inside the program's `import jax`, and must start no backend."""
    import shapebuckets as sb

    from ._engine.compiling.disk import enable_default_cache

    if options.cache_dir:
        sb.enable_disk_cache(options.cache_dir)
    elif not (options.no_cache or options.watch):
        enable_default_cache()
    if not options.watch:
        sb.install(options.buckets, check=options.check)
    if options.metrics_port is not None:
        try:
            server = sb.serve_metrics(options.metrics_port)
        except OSError as error:
            sys.exit(f"{_COMMAND}: --metrics-port {options.metrics_port}: {error.strerror}")
        _say(f"shapebuckets: the dashboard is at {server.url}/dashboard")


def _print_report(process: int) -> None:
    if os.getpid() == process:  # a forked child inherits the handler
        library = sys.modules.get("shapebuckets")
        _say(f"shapebuckets: {library.compile_report() if library else 'JAX was never imported'}")


def _say(text: str) -> None:
    if sys.__stderr__ and not sys.__stderr__.closed:
        print(text, file=sys.__stderr__, flush=True)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        _COMMAND,
        usage="%(prog)s [OPTIONS] (FILE | -m MODULE) [ARGS ...]",
        description="Run a Python program under shapebuckets.",
        allow_abbrev=False,
    )
    option = parser.add_argument
    option("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    option("--report", action="store_true", help="print the compile report at exit")
    option("--watch", action="store_true", help="print the report, and bucket nothing")
    option("--check", action="store_true", help="compare bucketed results with exact ones")
    option("--metrics-port", type=_port, metavar="N", help="serve the metrics and the dashboard")
    option("--buckets", type=_ladder, metavar="N,N,...", help="pad every length to these rungs")
    caching = parser.add_mutually_exclusive_group().add_argument
    caching(
        "--cache-dir",
        type=_directory,
        metavar="D",
        help=f"keep every executable in this directory, as {_CACHE_VARIABLE} does",
    )
    caching("--no-cache", action="store_true", help="keep no executables on disk")
    option("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.program[:1] == ["--"]:
        del options.program[0]
    if options.check and options.watch:
        parser.error("--watch buckets nothing, so --check would have nothing to compare")
    if options.buckets and options.watch:
        parser.error("--watch buckets nothing, so it takes no --buckets")
    if not (options.cache_dir or options.no_cache) and (named := os.environ.get(_CACHE_VARIABLE)):
        options.cache_dir = parser.parse_args([f"--cache-dir={named}"]).cache_dir
    if not options.program:
        parser.error("give a FILE to run, or -m MODULE")
    return options


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; give 0 to 65535")
    return int(text)


def _ladder(text: str) -> list[int] | None:
    if text == "adaptive":  # the worker's word; here it is the default, as the mode chooses rungs
        return None
    rungs = [part.strip() for part in text.strip("[]").split(",")]
    if not all(rung.isdecimal() and int(rung) for rung in rungs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a ladder; write rungs, as in 32,128,512")
    return [*map(int, rungs)]


def _directory(text: str) -> Path:
    path = Path(text).expanduser().absolute()  # now, since the program may change directory
    if path.exists() and not path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a file; give a directory")
    return path


if __name__ == "__main__":
    main()
