"""Which of JAX's calls the mode may take over, and which of their arguments are donated."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._engine import pieces, processes
from ..._engine.arguments.leaves import is_host_memory, placement
from ..._errors import EMPTY_ARRAY, Fallback
from ..._jax import host_arrays
from ..._jax.devices import current_mesh
from ..._jax.dispatching import Miss
from ..._jax.guards import transfers_are_guarded
from ..._jax.meshes import is_spread
from ..._program.jaxprs import nested

_LAID_OUT = Fallback("placement", "it asks for a layout; give the `jit` only a sharding")
_PINNED = Fallback(
    "placement", "it uses pinned host memory; move the arrays to the device before the call"
)
_CLOSED_OVER = Fallback(
    "placement", "it closes over a committed array; pass that array as an argument"
)
_NOT_AN_ARRAY = Fallback(
    "not an array", "it takes or returns a `Ref` or a token; pass an array and return the new one"
)
DEBUGGED = Fallback(
    "debugging",
    "the mode stands aside under `jax_debug_nans`, `jax_debug_infs` and JAX's profile-guided "
    "compiles; turn that setting off when you have finished with it",
)


def obstacle(miss: Miss) -> Fallback | None:
    """Why a call must be left to JAX, whatever its operations. None if there is no reason."""
    avals = [*miss.jaxpr.in_avals, *miss.jaxpr.out_avals]
    if not all(map(_is_an_array, avals)):
        return _NOT_AN_ARRAY
    if any(0 in aval.shape for aval in avals):
        return EMPTY_ARRAY
    constants = (constant for each in nested(miss.jaxpr) for constant in _jax.open_jaxpr(each)[1])
    if miss.names_a_layout:
        return _LAID_OUT
    if any(map(placement, constants)):
        return _CLOSED_OVER
    # An argument that is misplaced in any other way makes JAX raise, so no fix is ever shown.
    is_misplaced = any(map(_is_misplaced, miss.arguments, miss.in_shardings))
    return _PINNED if is_misplaced or any(map(is_host_memory, miss.shardings)) else None


def is_only_pieces(miss: Miss) -> bool:
    """Whether the call only cuts or joins arrays, and asks nothing that NumPy cannot give."""
    if not pieces.operation_of(miss.jaxpr, miss.arguments):
        return False
    is_placed = any(miss.in_shardings + miss.out_shardings) or miss.names_a_layout or current_mesh()
    is_placed = is_placed or any(is_host_memory(placement(each)) for each in miss.arguments)
    return not (is_placed or any(miss.donated) or transfers_are_guarded())


def donations(miss: Miss) -> tuple[int, ...]:
    """The donated arguments that an output could reuse. XLA decides whether it takes each."""
    if not any(miss.donated):
        return ()
    free = Counter((aval.shape, aval.dtype) for aval in miss.jaxpr.out_avals)
    found = []
    for i, (aval, is_donated) in enumerate(zip(miss.jaxpr.in_avals, miss.donated, strict=True)):
        if is_donated and free[kind := (aval.shape, aval.dtype)]:
            free[kind] -= 1
            found.append(i)
    return tuple(found)


def may_take_a_shortcut(miss: Miss) -> bool:
    """Whether the call runs on one device, and asks for no sharding."""
    is_placed = any(miss.in_shardings + miss.out_shardings) or current_mesh()
    return not (is_placed or any(map(is_spread, miss.arguments)) or processes.are_several())


def repeats_a_donation(arguments: Sequence[Any], flags: Sequence[bool]) -> bool:
    """Whether a donated array is passed twice. JAX raises for that, but padded copies would not."""
    if not any(flags):
        return False
    donated = [x for x, is_donated in zip(arguments, flags, strict=True) if is_donated]
    uses = Counter(map(id, arguments))
    return any(isinstance(x, jax.Array) and uses[id(x)] > 1 for x in donated)


def zeros(miss: Miss) -> tuple[int, ...]:
    """The positions of arguments that are Python's 0. `linspace` can be bucketed only from 0."""
    arguments = enumerate(miss.arguments)
    return tuple([i for i, x in arguments if type(x) in (int, float) and x == 0])


def has_float_iota(miss: Miss) -> bool:
    """Whether the program has a float `iota`, so `zeros` matters; see `_masking/uncertainty.py`."""
    counts = (each for each in miss.jaxpr.eqns if each.primitive is lax.iota_p)
    return any(jnp.issubdtype(each.params["dtype"], jnp.floating) for each in counts)


def _is_an_array(aval: _jax.Aval) -> bool:
    if type(aval) is not _jax.ShapedArray:
        return False
    return not host_arrays.is_key(aval.dtype) or jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _is_misplaced(argument: Any, wanted: Any) -> bool:
    """JAX has its own error for an argument that is not where `in_shardings` wants it."""
    own = placement(argument)
    is_elsewhere = own and wanted and not own.is_equivalent_to(wanted, argument.ndim)
    return bool(is_elsewhere) or is_host_memory(own)
