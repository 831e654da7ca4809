"""`shapebuckets tune`: the best ladder for a worker's traffic."""

from shapebuckets.hosting import suggest

from .client import request_json
from .errors import UserError


def run(url: str, count: int | None, power: float) -> None:
    data = request_json(url.rstrip("/").removesuffix("/dashboard") + "/dashboard/data")
    if not (isinstance(data, dict) and "functions" in data):
        raise UserError(f"{url} is not a shapebuckets worker")
    blocks = []
    for function in data["functions"]:
        for name, dimension in function["sizes"].items():
            histogram, rungs = dict(dimension["observed"]), dimension["rungs"]
            if best := suggest(histogram, rungs, count or len(rungs), lambda rung: rung**power):
                blocks.append(
                    f"{function['name']}, dimension {name}, {sum(histogram.values())} calls\n"
                    f"  now     {rungs}\n"
                    f"  best    {best.rungs}\n"
                    f"  saving  {best.saving:.1%} of the work, if a call costs {name}^{power:g}"
                )
    print("\n\n".join(blocks) or "No sizes have been observed yet. Send the worker some traffic.")
