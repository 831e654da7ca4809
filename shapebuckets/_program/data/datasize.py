"""Sizes that depend on data: a traced integer becomes a symbol that can be an axis length.

The program gives the symbol its value in a `define_size` equation, and reports that value with
its results. The value is unknown while tracing, so a test such as `k > 3` is answered from a guess
and kept as an *assumption*. If an assumption fails, the function is traced with the true value.
"""

import contextlib
import contextvars
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching
from jax.typing import ArrayLike

from ..._errors import SizeError
from ..._jax import hooks
from ..._sizes.ladders import positive
from ..symbolic.session import Session
from ..symbolic.symbols import is_symbol, term_of, wrap

T = TypeVar("T")

# What JAX raises when it is given a tracer for a size. The wording is its own in each place.
JAX_REFUSALS = (TypeError, IndexError, ValueError)
# The default guess. Every small number divides it, so that `x[:k].reshape(-1, 2)` traces.
LARGE_GUESS = 1_441_440

DEFINES = hooks.lasting_effect()
define_size_p = jex.Primitive("define_size")
define_size_p.multiple_results = True
define_size_p.def_effectful_abstract_eval(lambda _length, *, name: ([], {DEFINES}))


class NeedsData(TypeError):
    """The function has a size that depends on data, and this trace cannot carry it."""


class MisplacedSize(TypeError):
    """A size that depends on data is used where no single shape is right, as under `vmap`."""


def _refuse_batching(*_args: Any, **_params: Any) -> Any:
    raise MisplacedSize(
        "under vmap, a size that depends on the data would differ from row to row, so the rows "
        "would have no common shape. Keep the full shape and use `jnp.where`, give a fixed "
        "`size=`, or bucket the function of one row and run the rows with `f.map`"
    )


batching.fancy_primitive_batchers[define_size_p] = _refuse_batching


@dataclass(frozen=True)
class Guesses:
    """What a trace is told about its data sizes, by name."""

    found: Mapping[str, int] = field(default_factory=dict)
    """Values that this very call has turned out to have."""
    usual: Mapping[str, int] = field(default_factory=dict)
    """Values that an earlier call had."""

    def of(self, name: str) -> int:
        return self.found.get(name, self.usual.get(name, LARGE_GUESS))


class DataSizes:
    """The data sizes of one trace."""

    def __init__(self, session: Session, guesses: Guesses | None) -> None:
        self.are_allowed = guesses is not None
        self.were_wanted = False
        self.are_all_exact = True
        """Whether Python has seen only true ints, so that its errors are those of eager JAX."""
        self._session = session
        self.guesses = guesses or Guesses()
        self._known: dict[Hashable, tuple[Any, Any]] = {}
        self._contexts = contextlib.ExitStack()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = current.set(self)
        try:
            with self._contexts:
                if self.are_allowed:
                    self._contexts.enter_context(hooks.fresh_trace_caches())
                yield
        finally:
            current.reset(token)

    def once(self, purpose: Hashable, operands: tuple[Any, ...], make: Callable[[], T]) -> T:
        """`make()`, but only once for the same tracers, so that `x[mask] * y[mask]` lines up."""
        with hooks.where_made(*operands) as trace:
            key = purpose, id(trace), *(id(x) if is_traced(x) else _as_key(x) for x in operands)
            if key not in self._known:
                self._known[key] = make(), (trace, operands)  # they must keep their `id`s
            made: T = self._known[key][0]
        return made

    def define(self, length: jax.Array, ceiling: Any, is_in_range: bool) -> Any:
        """A symbol for `length`, or an int if a run found it to be under 2 or over `ceiling`.

        `is_in_range` promises that `0 <= length <= ceiling`. Otherwise that becomes an assumption.
        """
        session, top = self._session, None if ceiling is None else term_of(ceiling)
        name = f"#{len(session.ceilings)}"  # not an identifier, so never a user's name
        define_size_p.bind(as_int32(length), name=name)
        # Otherwise the next call of a jitted helper would reuse its trace, and with it this size.
        self._contexts.enter_context(hooks.fresh_trace_caches())
        found = self.guesses.found.get(name)
        # Empty and broadcast axes take paths of their own through JAX, as do its errors.
        if found is not None and (found < 2 or (top is not None and found > session.value(top))):
            session.assume(session.new_data_size(name, 0, found) - found, operator.eq)
            return found
        self.are_all_exact = False
        size = session.new_data_size(name, top, self.guesses.of(name))
        if not is_in_range:
            session.assume(size, operator.ge)
            if top is not None:
                session.assume(top - size, operator.ge)
        return wrap(size, session)


current: contextvars.ContextVar[DataSizes | None] = contextvars.ContextVar("sizes", default=None)


def data_sizes(function: str) -> DataSizes:
    sizes = current.get()
    if sizes is not None:
        sizes.were_wanted = True
    if sizes is None or not sizes.are_allowed:
        raise NeedsData(
            f"{function} got traced data outside a bucketed call, so its result has no shape. "
            "Put @sb.bucketed outermost, around any jit, vmap or scan. If it is there, it has "
            'fallen back, and `on_unsupported="raise"` says why.'
        )
    return sizes


def as_size(k: ArrayLike, max: int | None = None) -> int:
    """Makes a traced integer a size, inside a bucketed function: `jnp.arange(sb.as_size(k))`.

    A value past `max` is a `SizeError`. A `max` of up to 4,096 is also its capacity. Otherwise its
    bucket is learned: a call that overflows the bucket runs again in a larger one. Outside a trace
    this is `int(k)`.
    """
    if np.ndim(k) or not jnp.issubdtype(jnp.result_type(k), np.integer):
        raise TypeError(f"as_size: k must be one integer, not {jax.typeof(k)}")
    if max is not None and not is_symbol(max):
        positive("as_size: max", max)
    size: Any = size_of(k, max)
    if max is not None and current.get() and size > max:
        raise SizeError(f"as_size got {size}, past its max of {max}; raise max, or leave it out")
    return size  # type: ignore[no-any-return]


def size_of(k: Any, ceiling: Any = None) -> Any:
    """`k` as a size. A value past the ceiling comes back as an int, for the caller to refuse."""
    if not is_traced(k):
        return k if is_symbol(k) else int(k)
    sizes = data_sizes("sb.as_size")
    # `zeros(k)` after `as_size(k, max=8)` is the same size, and so takes the ceiling too.
    return sizes.once("size", (k,), lambda: sizes.define(k, ceiling, is_in_range=False))


def is_traced(value: Any) -> bool:
    """Under a `grad` with no `jit` around it, a tracer has a value."""
    return issubclass(type(value), jax.core.Tracer) and value.to_concrete_value() is None


def as_int32(value: Any) -> jax.Array:
    """Convert integers to int32. Values out of range are clamped, so they cannot wrap around."""
    target = np.iinfo(np.int32)
    if not is_symbol(value) and isinstance(value, int | np.integer):
        value = min(max(int(value), target.min), target.max)
    array = jnp.asarray(value)
    limits = jnp.iinfo(array.dtype)
    if limits.max > target.max:
        low, high = np.array([max(limits.min, target.min), target.max], array.dtype)
        array = lax.clamp(low, array, high)
    return array.astype(np.int32)


def _as_key(value: Any) -> Hashable:
    return value if value is None else term_of(value)
