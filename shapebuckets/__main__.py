"""`python -m shapebuckets [OPTIONS] (FILE | SCRIPT | -m MODULE | -c CODE) ARGS...`."""

import argparse
import os
from pathlib import Path

from ._front.launch.program import launcher_arguments, run
from ._front.launch.startup import CACHE_VARIABLE, Settings, cache_directory, start
from ._front.launch.watching import COMMAND, report_at_exit, serve_dashboard


def main() -> None:
    options = _parse(launcher_arguments())
    if options.report or options.watch:
        report_at_exit()
    start(Settings(*(getattr(options, name) for name in Settings._fields)))
    if options.metrics_port is not None:
        serve_dashboard(options.metrics_port)
    run(options.flag, options.program[0], options.program[1:])


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        COMMAND,
        usage="%(prog)s [OPTIONS] (FILE | SCRIPT | -m MODULE | -c CODE) [ARGS ...]",
        description="Run a Python program under shapebuckets. SCRIPT is the name of a console "
        "script, such as pytest. The other forms are Python's own.",
        allow_abbrev=False,
    )
    option = parser.add_argument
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
        help=f"keep every executable in this directory, as {CACHE_VARIABLE} does",
    )
    caching("--no-cache", action="store_true", help="keep no executables on disk")
    option("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = _split(parser, arguments)
    if options.check and options.watch:
        parser.error("--watch buckets nothing, so --check would have nothing to compare")
    if options.buckets and options.watch:
        parser.error("--watch buckets nothing, so it takes no --buckets")
    if not (options.cache_dir or options.no_cache) and (named := os.environ.get(CACHE_VARIABLE)):
        options.cache_dir = parser.parse_args([f"--cache-dir={named}"]).cache_dir
    if not options.program:
        parser.error("give a FILE or a SCRIPT to run, -m MODULE or -c CODE")
    return options


def _split(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """As in Python, `-m` and `-c` end the options, and their value may be joined to them."""
    at = next((i for i, each in enumerate(arguments) if each.startswith(("-m", "-c"))), None)
    if at is not None and not (options := parser.parse_args(arguments[:at])).program:
        options.flag, joined = arguments[at][:2], arguments[at][2:]
        options.program = [joined] * bool(joined) + arguments[at + 1 :]
        return options
    options = parser.parse_args(arguments, argparse.Namespace(flag=None))
    if options.program[:1] == ["--"]:
        del options.program[0]
    return options


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; give 0 to 65535")
    return int(text)


def _ladder(text: str) -> tuple[int, ...] | None:
    if text == "adaptive":  # the worker's word; here it is the default, as the mode chooses rungs
        return None
    rungs = [part.strip() for part in text.strip("[]").split(",")]
    if not all(rung.isdecimal() and int(rung) for rung in rungs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a ladder; write rungs, as in 32,128,512")
    return tuple(map(int, rungs))


def _directory(text: str) -> Path:
    path = cache_directory(text)
    if path.exists() and not path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a file; give a directory")
    return path


if __name__ == "__main__":
    main()
