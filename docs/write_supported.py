"""Writes `supported.md` from the rule table. Run `make docs`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from shapebuckets._masking.conditions import BY_PRIMITIVE
from shapebuckets._masking.rules.unsupported import UNSUPPORTED
from shapebuckets._masking.table import BUILT_IN
from shapebuckets._program.idioms import FALL_BACK, NEED_A_TEMPLATE

PAGE = Path(__file__).with_name("supported.md")
TEMPLATE = """\
# What is supported

Code that does not touch a varying size always works. Otherwise every primitive of `jax.lax` is masked, except
those below. That covers indexing, sorting, convolutions, FFTs, linear algebra, random numbers, control flow
and callbacks. What is not masked [falls back](masking.md#the-fallback), with a warning that says what to
write instead. `make docs` generates this page.

- A `scan` over a varying axis runs only its true steps, in groups of `unroll`, or of 8 for `unroll=True`. On
  a GPU that would wait for the host at each step. So there it runs the whole bucket, unless its body has an
  effect, a callback, a `while` or a `cond`, or its carry has over about a million elements.
- In `lax.platform_dependent`, only the branch in use must be maskable.
- Any other primitive of JAX's falls back. So does another library's if it is lowered by hand or to a custom
  kernel, until it has [a rule](architecture.md#adding-a-rule).

## Uses that fall back

{limits}

For a factorisation, compute it with NumPy or SciPy. Inside a jitted or bucketed function, call that through
`jax.pure_callback`, which is masked.

## Primitives that fall back

{unsupported}

## Scans that fall back

| A [parallel scan](masking.md#parallel-scans) | Write instead |
| --- | --- |
| whose function reduces, indexes or counts along its axis | `jax.vmap` of a function for one pair |
| whose function has an effect, a callback, a random draw or another library's primitive | `lax.scan` |
| on an explicit mesh | a scan inside `shard_map`, or `lax.scan` |
| whose gradient is differentiated, as in `jax.hessian` | `jax.jacfwd` twice, or `jax.grad` of `jax.jvp` |
| under `checkify`'s automatic checks | `checkify.check` on its result |
| in the gradient of `lax.reduce` | the last element of `lax.associative_scan` |

## Reasons

Warnings, `f.explain` and the metrics' `reason` label name a primitive, or one of these reasons.

- Python that needs a [template](masking.md#templates): {templates}.
- Python that falls back: {idioms}.
- [Values that fall back](masking.md#values-that-fall-back): {values}.
"""  # noqa: E501


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * 2, *rows))


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def page() -> str:
    limits = defaultdict(list)
    for name, entry in BUILT_IN.items():
        limits[entry.limit].append(name)
    return TEMPLATE.format(
        limits=table(
            ["Primitives", "Fall back with"],
            ([listed(v), k] for k, v in sorted(limits.items()) if k),
        ),
        unsupported=table(
            ["Primitives", "Way out"], ([listed(v), k] for k, v in UNSUPPORTED.items())
        ),
        templates=listed(NEED_A_TEMPLATE),
        idioms=listed(FALL_BACK),
        values=listed({each.reason for each in BY_PRIMITIVE.values()}),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
