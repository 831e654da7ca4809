"""`shapebuckets tune`: the best ladder for a worker's traffic."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from shapebuckets.hosting import as_code, is_kept, suggest

from .client import request_json
from .errors import UserError


def run(url: str, count: int | None, power: float | None) -> None:
    data = request_json(url.rstrip("/").removesuffix("/dashboard") + "/dashboard/data")
    if not (isinstance(data, dict) and "functions" in data):
        raise UserError(f"{url} is not a shapebuckets worker")
    blocks = [block for each in data["functions"] for block in _advice(each, count, power)]
    print("\n\n".join(blocks) or "No sizes have been observed yet. Send the worker some traffic.")


def _advice(function: Mapping[str, Any], count: int | None, power: float | None) -> Iterator[str]:
    used = {name: dimension["rungs"] for name, dimension in function["sizes"].items()}
    ladders, fitted = function["ladders"], {}
    for name, dimension in function["sizes"].items():
        histogram, ladder = dict(dimension["observed"]), ladders.get(name) or ladders.get("")
        heading = (
            f"{function['name']}, dimension {name}, {sum(histogram.values())} calls\n"
            f"  now     {used[name]}\n"
        )
        if ladder and is_kept(ladder):
            yield f"{heading}  keep    {ladder['code']}"
        elif ladder and (power or dimension["curve"]):
            cost, basis = _cost(name, dimension["curve"], power)
            if best := suggest(histogram, used[name], count, cost, len(used), ladder["step"]):
                if best.saving > 0 if count else best.is_worthwhile(function["waste"]):
                    fitted[name] = best
                yield f"{heading}  best    {best.rungs}\n  saving  {best.saving:.1%} of {basis}"
    if code := as_code(ladders, used, fitted):
        yield f"Paste into the decorator of {function['name']}:\n  {code}"


def _cost(name: str, curve: Any, power: float | None) -> tuple[Callable[[int], Any], str]:
    """What a call costs at a rung, and what a saving is then a share of."""
    if power:
        return lambda rung: rung**power, f"the work, if a call costs {name}^{power:g}"
    cost = functools.partial(np.interp, xp=curve["rungs"], fp=curve["costs"])
    return cost, f"the function's {curve['measure']}, by the cost model"
