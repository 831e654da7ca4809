"""What a host needs to know about a bucketed function, beyond its public methods."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from .._arguments.inference import InferredDims
from .._errors import Fallback
from .._function import Bucketed
from .._padded import Padded
from .._runtime.signature import Signature
from .._sizes.spec import Axes
from .._tracing import idioms
from .examples import Examples, has_each


class Inspector:
    def __init__(self, function: Bucketed[..., Any]) -> None:
        self._engine = function._engine
        self._receiver = function._receiver
        self._dispatcher = function._engine.dispatcher
        self.tally = self._dispatcher.tally

    @property
    def infers_its_spec(self) -> bool:
        return isinstance(self._dispatcher.router.dims, InferredDims)

    @property
    def learned_rungs(self) -> Mapping[str, Sequence[int]]:
        return self._dispatcher.router.ladders.learned

    def restore(
        self, sizes: Mapping[str, Mapping[int, int]], learned_rungs: Mapping[str, Sequence[int]]
    ) -> None:
        """Carry on from what an earlier process observed and learned."""
        for name, histogram in sizes.items():
            for size, calls in histogram.items():
                self.tally.size_counts({name: size})[0].value += calls
        self._dispatcher.learner.restore(learned_rungs)

    def sizes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[dict[str, int]]:
        """Those of a call, or of each example of a `map`."""
        return (sizes for _, sizes in self._identify(args, kwargs))

    def kind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        """Equal for calls that one warm-up covers."""
        serials = frozenset(signature.serial for signature, _ in self._identify(args, kwargs))
        padded = (type(leaf) is Padded for leaf in jax.tree.leaves((args, kwargs)))
        return serials, has_each(args, kwargs), *padded

    def input_axes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Axes]:
        signature = self._signature(args, kwargs)
        return {signature.layout.paths[i]: axes for i, axes in signature.axes.items()}

    def output_shapes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Any]:
        """For each executable of such a call, the result with an `ArrayType` at each leaf."""
        executables = self._signature(args, kwargs).live().values()
        return (each.out_tree.unflatten(each.outputs) for each in executables)

    def fallback_for_some_data(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Fallback | None:
        executables = self._signature(args, kwargs).live().values()
        sources = [guard.source for each in executables for guard in each.assumptions]
        return idioms.fallback("data-dependent size", sources[0]) if sources else None

    def _signature(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Signature:
        return next(self._identify(args, kwargs))[0]

    def _identify(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Signature, dict[str, int]]]:
        calls = [(self._receiver + args, kwargs)]
        if has_each(args, kwargs):
            examples = Examples(self._engine, *calls[0])
            calls = [*map(examples.arguments, range(examples.count))]
        for call in (self._engine.take_apart(*each) for each in calls):
            yield self._dispatcher.router.identify(call)
