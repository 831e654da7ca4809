"""The lengths that some rules need to be fixed, each with the way around it.

A rule asks here while it masks. The compile report asks about a program that plain JAX compiles,
so that it does not advise bucketing what could not be bucketed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Shape = Sequence[Any]
Lengths = Callable[[Shape, Sequence[Shape], Mapping[str, Any]], Shape]
"""It is given the shapes of the first operand and of the results, and the parameters."""


class Limit(NamedTuple):
    what: str
    way_out: str
    lengths: Lengths
    way_out_is_numpy: bool = False


def _on_the_host(what: str, function: str, lengths: Lengths) -> Limit:
    way_out = (
        f"compute it with NumPy or SciPy, as in `{function}`, and inside a jitted function call "
        "that through `jax.pure_callback`"
    )
    return Limit(what, way_out, lengths, way_out_is_numpy=True)


def _of_a_matrix(function: str) -> Limit:
    return _on_the_host("the size of the matrix", function, lambda a, *_: a[-2:])


BY_PRIMITIVE = {
    "eig": _of_a_matrix("np.linalg.eig"),
    "eigh": _of_a_matrix("np.linalg.eigh"),
    "hessenberg": _of_a_matrix("scipy.linalg.hessenberg"),
    "schur": _of_a_matrix("scipy.linalg.schur"),
    "tridiagonal": _of_a_matrix("scipy.linalg.lapack.ssytrd"),
    "qr": _on_the_host(
        "with pivoting, the number of columns",
        "scipy.linalg.qr",
        lambda a, _, params: a[-1:] if params.get("pivoting") else (),
    ),
    "svd": _on_the_host(
        "for singular vectors, the shorter side of the matrix",
        "np.linalg.svd",
        lambda _, results, params: results[0][-1:] if params["compute_uv"] else (),
    ),
    "approx_top_k": Limit(
        "`k` and the axis searched",
        "use `lax.top_k`",
        lambda x, _, params: (params["k"], x[params["reduction_dimension"]]),
    ),
}
