"""What it takes to reach into JAX for parallel scans, and to transform a function of pairs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax._src import core
from jax._src.interpreters import ad, batching, mlir, partial_eval

from . import Jaxpr, hooks, patches, versions

with contextlib.suppress(ImportError):  # then its feature is off
    from jax._src import checkify

TakesLength = Callable[[Any], bool]

# True while we trace, False where JAX must trace its own scans, and otherwise None. It is part of
# the key of each of JAX's trace caches, so none of the three is handed a trace of another.
_is_ours = jax.make_user_context(None)


_TRANSFORMATIONS = (
    ()
    if versions.SCANS.lacks
    else (ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace, partial_eval.JaxprTrace)
)


class Interception:
    """Offers scans, and products that are differentiated, to functions of ours.

    `scan` takes the arguments of `lax.associative_scan`, and returns its result. `product` takes an
    array's type and axes, and returns a function of the array. Both are also given a test of the
    length. Where they return None, JAX goes on as usual.
    """

    def __init__(self, scan: Callable[..., Any], product: Callable[..., Any]) -> None:
        self._scan = scan
        self._product = product
        self._takes_elsewhere: TakesLength | None = None
        diverted = {versions.FLATTEN: self._flatten, versions.REDUCE_JVP: self._reduce_jvp}
        self._hooks = hooks.Hooks(diverted, is_wanted=self._test)

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        with self._hooks.installed(), _is_ours(True):
            yield

    @contextlib.contextmanager
    def in_any_thread(self, takes: TakesLength) -> Iterator[None]:
        """The key of JAX's caches stays as it is, or all that it has compiled would be lost."""
        with self._hooks.installed():
            self._takes_elsewhere = takes
            try:
                yield
            finally:
                self._takes_elsewhere = None

    def _test(self) -> TakesLength | None:
        if _is_ours.value is None:
            return self._takes_elsewhere
        return (lambda _length: True) if _is_ours.value else None

    def _flatten(self, original: patches.Original, *args: Any, **options: Any) -> Any:
        """`associative_scan` does its work in closures, but it begins by flattening its elements.

        Nothing simpler reaches it. Libraries import the function by name, so a replacement would
        miss them. Its halving unrolls to other operations at each length, so no template fits it.
        """
        leaves, tree = original(*args, **options)
        if (caller := hooks.Caller()).name != "associative_scan" or not (takes := self._test()):
            return leaves, tree
        result = self._scan(*(caller[name] for name in ("fn", "elems", "reverse", "axis")), takes)
        if result is None:
            return leaves, tree
        # JAX is left to scan one element, which takes no work, and to "unflatten" our result.
        return [np.zeros((1,) * np.ndim(leaves[0]), bool)], _Finished(result)

    def _reduce_jvp(self, original: patches.Original, *args: Any) -> Any:
        *_, primals, tangents, axes = args
        if hooks.Caller().name != "_reduce_prod_jvp_rule" or not (takes := self._test()):
            return original(*args)
        multiply = self._product(jax.typeof(primals[0]), axes, takes)
        return jax.jvp(lambda x: [multiply(x)], primals, tangents) if multiply else original(*args)


class _Finished:
    """It stands for the tree of the elements, and gives the scan's result as their values."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def unflatten(self, _leaves: Any) -> Any:
        return self._result


def is_building_a_jaxpr() -> bool:
    """Whether `jit` or its like is tracing, with only differentiation and `vmap` on the way."""
    trace: Any = core.trace_ctx.trace
    while type(trace) in _TRANSFORMATIONS:
        trace = trace.parent_trace
    return type(trace) is partial_eval.DynamicJaxprTrace


class Unrollable(jex.Primitive):
    """A primitive that stands for the JAX code `unrolled`.

    An interpreter that has no rule for it, such as `jet`, is given that code.
    """

    multiple_results = True

    def __init__(self, name: str, unrolled: Callable[..., Any]) -> None:
        super().__init__(name)
        self._unrolled = unrolled
        self.def_impl(unrolled)  # type: ignore[no-untyped-call]
        mlir.register_lowering(self, mlir.lower_fun(unrolled))
        if not versions.SCANS.lacks:
            checkify.error_checks[self] = self._checked

    def bind(self, *operands: Any, **params: Any) -> Any:
        if type(core.trace_ctx.trace) in (*_TRANSFORMATIONS, partial_eval.DynamicJaxprTrace):
            return super().bind(*operands, **params)  # type: ignore[no-untyped-call]
        return self._unrolled(*operands, **params)

    def _checked(self, *arguments: Any, **params: Any) -> Any:
        """`checkify` looks for NaN and the like in each operation."""
        # Newer versions pass a context first.
        contexts = int("ctx" in inspect.signature(checkify.checkify_jaxpr).parameters)
        context, (error, wanted, *operands) = arguments[:contexts], arguments[contexts:]
        if wanted <= checkify.user_checks:  # those have an effect, so there is none inside
            return error, self.bind(*operands, **params)
        jaxpr = jax.make_jaxpr(functools.partial(self._unrolled, **params))(*operands)
        return checkify.checkify_jaxpr(*context, jaxpr, wanted, error, *operands)


def as_usual() -> contextlib.AbstractContextManager[Any]:
    """JAX traces its own scans in this context."""
    return _is_ours(False)  # type: ignore[no-any-return]


def jvp_of(
    jaxpr: Jaxpr, has_tangent: Sequence[bool], at_least: Sequence[bool]
) -> tuple[Jaxpr, list[bool]]:
    """A function of the inputs and then their tangents, and which of its outputs get one."""
    return ad.jvp_jaxpr(jaxpr, has_tangent, at_least)


def vmap_of(
    jaxpr: Jaxpr, axis_data: Any, is_batched: Sequence[bool], at_least: Sequence[bool]
) -> tuple[Jaxpr, list[bool]]:
    """A function whose batches are along the first axis, and which of its outputs are batches."""
    batched, outputs = batching.batch_jaxpr(jaxpr, axis_data, is_batched, [*at_least])
    return batched, [*outputs]


def known_part_of(
    jaxpr: Jaxpr, is_unknown: Sequence[bool], at_least: Sequence[bool]
) -> tuple[Jaxpr, list[bool]]:
    """A function of the known inputs that returns the known outputs first, and which are not."""
    known, _, outputs, _ = partial_eval.partial_eval_jaxpr_nounits(jaxpr, is_unknown, at_least)
    return known, outputs


def split_when_partly_known(primitive: jex.Primitive, known_results: Callable[..., Any]) -> None:
    """Tell JAX's partial evaluation, which takes all results for unknown if one operand is.

    `known_results(operands, **params)` has None for each unknown value, both given and returned.
    """

    def rule(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
        results = trace.default_process_primitive(primitive, tracers, params)
        operands = [each.pval.get_known() for each in tracers]
        if all(each is not None for each in operands):
            return [*results]
        pairs = zip(results, known_results(operands, **params), strict=True)
        return [unknown if known is None else known for unknown, known in pairs]

    if not versions.SCANS.lacks:
        partial_eval.custom_partial_eval_rules[primitive] = rule
