"""What importing the library changes in JAX, so that it takes a symbolic size like an int.

Each patch acts only on our own symbols, which no other trace holds. For any other value JAX does
what it always did. `hooks.py` is for the patches that last for one trace.
"""

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core, dtypes, source_info_util, traceback_util
from jax._src.interpreters import pxla

from . import versions

with contextlib.suppress(ImportError):  # then its feature is off
    from jax._src.numpy import einsum

Original = Callable[..., Any]
Patch = Callable[..., Any]
"""Takes the function that it stands in for, and then that function's arguments."""

# Or JAX would take `diverted` for the user's code, in every program's errors and profiles.
source_info_util.register_exclusion(__file__)
traceback_util.register_exclusion(__file__)


def divert(name: str, patch: Patch, is_wanted: Callable[..., object]) -> Callable[[], None]:
    """Send a helper's calls to `patch` if `is_wanted(*arguments)`. It returns the way to undo that.

    Only the name `module:path` is bound anew. JAX looks its helpers up at each call, so this works
    however the public function was imported, and no function object is changed.
    """
    original = pkgutil.resolve_name(name)

    @functools.wraps(original)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if is_wanted(*args, *kwargs.values()):
            return patch(original, *args, **kwargs)
        return original(*args, **kwargs)

    module, _, path = name.partition(":")
    owner = pkgutil.resolve_name(module)
    outer, _, inner = path.partition(".")
    if not inner:
        return _bind(owner, outer, diverted)
    holder = getattr(owner, outer)
    if not isinstance(holder, types.ModuleType):
        return _bind(holder, inner, diverted)
    # Others use that module too, such as `operator`, so this one gets a view of its own.
    view = types.ModuleType(holder.__name__)
    vars(view).update({inner: diverted, "__getattr__": functools.partial(getattr, holder)})
    return _bind(owner, outer, view)


def _bind(owner: Any, attribute: str, value: Any) -> Callable[[], None]:
    if attribute in vars(owner):
        undo = functools.partial(setattr, owner, attribute, vars(owner)[attribute])
    else:  # a method, which its class goes on holding
        undo = functools.partial(delattr, owner, attribute)
    setattr(owner, attribute, value)
    return undo


def register_scalar_type(cls: type, like: type | None, number: Callable[[Any], Any]) -> None:
    """Let JAX take `cls` where it takes the Python scalar type `like`, or else a NumPy scalar.

    As an argument of a compiled function, a symbol is passed as `number(symbol)`.
    """

    def put(values: Sequence[Any], shardings: Any, layouts: Any, copying: Any) -> Any:
        return pxla.shard_args(shardings, layouts, copying, [*map(number, values)])

    pxla.shard_arg_handlers[cls] = put
    core.pytype_aval_mappings[cls] = lambda symbol: symbol.as_aval()
    dtypes.register_canonicalize_value_handler(cls, None)
    if like is not None:
        dtypes.register_weak_scalar_type(cls)
        dtypes.python_scalar_types.add(cls)
        dtypes.python_scalar_types_to_dtypes[cls] = dtypes.python_scalar_types_to_dtypes[like]


def register_einsum_planner(size_type: type, planner: Callable[..., Any]) -> None:
    if versions.EINSUM.is_on():
        einsum._poly_einsum_handlers[size_type] = planner  # type: ignore[index]


def allow_symbolic_parameters(is_size: Callable[[Any], bool]) -> None:
    """Divert the helpers that would refuse a symbolic size, or treat it otherwise than an int."""
    for name, patch in FOR_SYMBOLS.items():
        if _FEATURES[name].is_on():
            divert(name, patch, lambda *arguments: any(map(is_size, arguments)))


def _index(_original: Original, size: Any) -> Any:
    """Paddings, FFT lengths and indices may be symbolic, but for one `operator.index` on entry."""
    return size


def _constant(original: Original, like: Any, size: Any) -> Any:
    """`take(mode="wrap")` makes a NumPy constant of the axis length in JAX 0.10."""
    if size > jnp.iinfo(like.dtype).max:  # NumPy's error is the one that `jit` raises
        return original(like, size)
    return lax.convert_element_type(size.dimension_as_value(), like.dtype)


def _arange(
    original: Original, start: Any, stop: Any, step: Any, dtype: Any, **options: Any
) -> Any:
    """JAX steps through a range of 16-bit floats in float32, but not if a bound is symbolic."""
    if step is None or dtype is None or not jnp.issubdtype(dtype, np.floating):
        return original(start, stop, step, dtype, **options)
    wide = np.float32 if jnp.finfo(dtype).bits < 32 else dtype
    return original(start, stop, step, wide, **options).astype(dtype)


ARANGE = "jax._src.numpy.lax_numpy:_arange"
FOR_SYMBOLS: dict[str, Patch] = {
    "jax._src.lax.convolution:operator.index": _index,
    "jax._src.numpy.fft:operator.index": _index,
    "jax._src.numpy.indexing:operator.index": _index,
    "jax._src.numpy.indexing:lax._const": _constant,
    ARANGE: _arange,
}
_FEATURES = {
    name: versions.Feature("some functions are traced at each size", helpers=[name])
    for name in FOR_SYMBOLS
}
