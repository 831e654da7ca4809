"""Writes `supported.md` from the rule table. Run `make docs`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from shapebuckets._masking.rules.unsupported import UNSUPPORTED
from shapebuckets._masking.table import BUILT_IN
from shapebuckets._tracing.idioms import REWRITES

PAGE = Path(__file__).with_name("supported.md")
TEMPLATE = """\
# What is supported

`make docs` generates this page from the rule table. Whatever does not touch a varying size always
works. Whatever falls back still gives the right answer, at [one compile per size](masking.md).

## Primitives that are masked

Some exist only in newer versions of JAX.

{masked}

These uses of them fall back:

{limits}

## Python that falls back

The reason is the one in the warning, in `f.explain` and in the `reason` label.

{idioms}

## Primitives that fall back

So does any primitive that is not on this page.

{unsupported}
"""


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * 2, *rows))


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def page() -> str:
    families, limits = defaultdict(list), defaultdict(list)
    for name, entry in BUILT_IN.items():
        families[entry.family].append(name)
        limits[entry.limit].append(name)
    return TEMPLATE.format(
        masked=table(
            ["Family", "Primitives"], ([k, listed(v)] for k, v in sorted(families.items()))
        ),
        limits=table(
            ["Primitives", "With"], ([listed(v), k] for k, v in sorted(limits.items()) if k)
        ),
        idioms=table(["Reason", "Way out"], ([f"`{k}`", v] for k, v in REWRITES.items())),
        unsupported=table(
            ["Primitives", "Way out"], ([listed(v), k] for k, v in UNSUPPORTED.items())
        ),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
