"""`python -m benchmarks [NAME...]` prints a table, and draws `build/benchmarks.png`."""

import os
import platform
import sys
from pathlib import Path

import jax

from . import report
from .harness import collect, in_a_new_process

NAMES = [
    "whole_program",
    "choosing",
    "new_sizes",
    "never_worse",
    "cold_start",
    "warm",
    "tiny_call",
    "adaptive",
    "compile_time",
    "scaling",
    "templates",
    "process_wide",
    "scans",
    "outer_grad",
    "decode",
    "data_sizes",
    "ragged_batch",
    "corpus",
    "stalls",
    "soak",
    "serving",
    "undecorated",
    "streams",
]


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"there is no benchmark {min(unknown)!r}; there are {', '.join(NAMES)}")
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores\n")
    print(report.HEADER)
    comparisons = []
    for name in names or NAMES:
        found = in_a_new_process(collect, name)
        comparisons += found
        print(*map(report.rows, found), sep="\n", flush=True)
    print(f"\nThe chart is in {report.draw(comparisons, Path('build/benchmarks.png'))}")


if __name__ == "__main__":
    main(sys.argv[1:])
