"""All that a host, such as the inference worker, needs of the library beyond its public names.

The worker is released with the library, and imports nothing else from inside it.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from ._engine import batches
from ._engine.arguments.commitments import Commitments
from ._engine.arguments.examples import Each, Examples, has_each
from ._engine.compiling.disk import write_atomically
from ._engine.compiling.executable import Executable
from ._engine.routing.description import facts
from ._engine.routing.inferred import InferredDims
from ._engine.routing.route import Route
from ._engine.routing.signature import Signature
from ._engine.routing.supervision import Supervisor
from ._engine.transfers.padded import Padded
from ._errors import StateChangedError, StrayCompileError
from ._front.bucketed import Bucketed
from ._front.mode.install import mode_for_a_server, serving
from ._front.mode.served import Need, ServedMode
from ._jax.source import user_line
from ._observe.changes import Aspect, differences
from ._observe.dashboard.board import Board, Document
from ._observe.dashboard.server import other_site
from ._observe.tally import Tally, tallies
from ._observe.tuning import as_code, is_kept, suggest
from ._observe.warm_up import warming_up
from ._sizes.spec import Axes, Spec

__all__ = [
    "Axes",
    "Board",
    "Commitments",
    "Document",
    "Each",
    "Inspector",
    "Need",
    "ServedMode",
    "Spec",
    "StateChangedError",
    "StrayCompileError",
    "Supervisor",
    "Tally",
    "as_code",
    "is_kept",
    "mode_for_a_server",
    "other_site",
    "serving",
    "suggest",
    "tallies",
    "user_line",
    "warming_up",
    "write_atomically",
]

_OF_A_SHAPE = frozenset([Aspect.COUNT, Aspect.RANK, Aspect.LENGTH])
_OF_A_PARAMETER = frozenset(
    [Aspect.STATIC_INT, Aspect.STATIC_FLOAT, Aspect.STATIC, Aspect.TREE, Aspect.WEAK_TYPE]
)


class Inspector:
    """What a host may ask of a bucketed function. Arguments are those of a call or of a `map`."""

    def __init__(self, function: Bucketed[..., Any]) -> None:
        self._engine = engine = function._engine
        self._router, self._compiler = engine.router, engine.compiler
        self._parameters = engine.parameters
        self._receiver = function._receiver
        self._arguments = function._arguments
        self.tally = engine.tally
        self.restore = engine.tuner.restore

    @property
    def infers_its_spec(self) -> bool:
        return isinstance(self._engine.definition.dims, InferredDims)

    @property
    def learned_rungs(self) -> Mapping[str, Sequence[int]]:
        learned = self._router.ladders.learned
        return {name: sorted(rung for of, rung in learned if of == name) for name, _ in learned}

    def sizes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[dict[str, int]]:
        """Those of a call, or of each example of a `map`."""
        return (sizes for _, sizes in self._identify(args, kwargs))

    def kind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        """Equal for calls that one warm-up covers."""
        serials = frozenset(signature.serial for signature, _ in self._identify(args, kwargs))
        padded = (type(leaf) is Padded for leaf in jax.tree.leaves((args, kwargs)))
        return serials, has_each(args, kwargs), *padded

    def batch_keys(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Hashable | None]:
        """For each example of a `map`, a key that its batch has; None if it must run alone."""
        given = self._receiver + args, kwargs
        args, kwargs = self._arguments(args, kwargs)
        if not has_each(args, kwargs):  # they hold objects that a call may change
            return [None] * Examples(self._parameters.form(*given), *given).count
        examples = Examples(self._parameters.form(args, kwargs), args, kwargs)
        routes = batches.routes(self._engine, examples) if examples.count else ()
        return [self._batch_key(route) for route, _ in routes]

    def cache_bytes(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], max_sizes: Mapping[str, int]
    ) -> int:
        """What the `Padded` and the donated arguments of a call take in the largest bucket."""
        args, kwargs = self._arguments(args, kwargs)
        if has_each(args, kwargs):
            args, kwargs = Examples(self._parameters.form(args, kwargs), args, kwargs).arguments(0)
        call = self._parameters.take_apart(args, kwargs)
        signature, sizes = self._router.signatures.identify(call)
        lengths = dict(
            signature.rungs(self._router.ladders, {name: max_sizes[name] for name in sizes})
        )
        return sum(
            each.bytes_at(lengths)
            for i, each in enumerate(signature.inputs)
            if type(call.leaves[i]) is Padded or i in signature.donated
        )

    def could_come_from_a_request(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        weights: Collection[Any],
        has_parameters: bool,
    ) -> bool:
        """Whether a request could be why this call is unlike the warm ones.

        A request sets shapes, but not those of `weights`. Its parameters may be static values.
        """
        args, kwargs = self._arguments(args, kwargs)
        if has_each(args, kwargs):
            args, kwargs = Examples(self._parameters.form(args, kwargs), args, kwargs).arguments(0)
        call = self._parameters.take_apart(args, kwargs)
        signature, _ = self._router.signatures.identify(call)
        kept = {*map(id, weights)}
        own = {path for path, x in zip(signature.paths, call.leaves, strict=True) if id(x) in kept}
        aspects = _OF_A_SHAPE | _OF_A_PARAMETER if has_parameters else _OF_A_SHAPE
        warm = (each for each in self._router.signatures if any(self._executables_of(each)))
        changes = (differences(facts(x.description), facts(signature.description)) for x in warm)
        return any(all(t.aspect in aspects and t.subject not in own for t in x) for x in changes)

    def input_axes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Axes]:
        signature, _ = next(self._identify(args, kwargs))
        return {signature.paths[i]: axes for i, axes in signature.axes.items()}

    def output_shapes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Any]:
        """For each executable of such a call, the result with an `ArrayType` at each leaf."""
        return (each.out_tree.unflatten(each.outputs) for each in self._executables(args, kwargs))

    def _batch_key(self, route: Route) -> Hashable | None:
        # A batch that fails has already used up every example's donated arguments. So an example
        # that may be refused, because it needs a compile or a fallback, runs alone. So does one
        # that donates, if its data can make it fail.
        if route.fallback or not (route.can_batch and self._compiler.is_compiled(route)):
            return None
        if route.signature.donated and _may_fail_while_running(route):
            return None
        # `map` puts growing caches of different buckets in one batch where that is quicker.
        return route.variant if route.bucket.growth else route.key, *map(id, self._receiver)

    def _executables(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Executable]:
        signature, _ = next(self._identify(args, kwargs))
        return [*self._executables_of(signature)]

    def _executables_of(self, signature: Signature) -> Iterator[Executable]:
        return (executable for _, executable in self._compiler.compiled_routes(signature))

    def _identify(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Signature, dict[str, int]]]:
        args, kwargs = self._arguments(args, kwargs)
        if not has_each(args, kwargs):
            return iter(
                [self._router.signatures.identify(self._parameters.take_apart(args, kwargs))]
            )
        examples = Examples(self._parameters.form(args, kwargs), args, kwargs)
        return (
            self._router.signatures.identify(examples.call(index))
            for index in range(examples.count)
        )


def _may_fail_while_running(route: Route) -> bool:
    """In a callback, at a NaN that JAX is to report, or at a size that depends on the data."""
    variant = route.variant
    has_callbacks = variant.trace and variant.trace.has_effects
    checks_numbers = jax.debug_nans.value or jax.debug_infs.value
    return bool(has_callbacks or checks_numbers or variant.assumptions or variant.learned)
