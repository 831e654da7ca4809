"""Compiles a program for one bucket."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import _jax
from ..._jax.devices import current_mesh
from ..._jax.inline import running_inline
from ..._jax.source import standing_for
from ..._masking.data_sizes import Limit
from ..._masking.program import Program, SizeArguments
from ..._masking.spelling import Speller
from ..._program.trace import ArrayType
from ..._sizes.expr import variables
from ..._sizes.region import Guard
from ..arguments.leaves import is_host_memory, placement
from ..routing.route import Batch
from ..tuning.meter import Meter
from . import disk
from .separate import run_batch

_BYTES_THAT_MAY_NOT_FIT = 2**24


@dataclass(frozen=True, eq=False)
class Executable:
    """A compiled program, and what it takes to call it. Its fields are the `Program`'s."""

    compiled: Callable[..., list[jax.Array]]
    constants: list[Any]
    size_arguments: SizeArguments
    out_tree: Any
    outputs: Sequence[ArrayType]
    reported: Mapping[str, Limit]
    assumptions: Sequence[Guard]
    capacities: Sequence[tuple[int, ...]]
    """The padded shape of each argument leaf."""
    out_axes: Sequence[tuple[int, ...]]
    """The varying axes of each output."""
    is_first_half: bool = False
    """Whether it is the forward half of a gradient, whose outputs are not its program's.

    See `_front/transforms/halves.py`.
    """
    closes_over_a_ref: bool = False
    meter: Meter = field(default_factory=Meter)


class Outline(NamedTuple):
    """What a program does, as far as tracing it shows."""

    out_tree: Any
    outputs: Sequence[ArrayType]
    has_effects: bool
    depends_on_data: bool
    """Whether the data decides the shape of an output, or whether the program is valid at all."""
    has_conditions: bool
    """Whether a masking rule sets a condition on the data, to be checked after each run."""


@dataclass(frozen=True)
class Source:
    """A program as a function of flat arrays: the true sizes, the constants, then the leaves."""

    program: Program
    original: Callable[..., Any]
    """The user's function, which JAX's errors and profiles should name."""
    name: str
    """The function's name and the bucket, as in `loss[n=64]`."""
    leaves: Sequence[jax.ShapeDtypeStruct]
    batch: Batch | None = None
    compiler_options: Mapping[str, Any] | None = None
    runs_inline: bool = False
    """Whether a run takes place in its caller's thread, if it is on a CPU."""
    is_poisoned: bool = False
    """For `sb.check`: one more constant chooses what goes into the padding."""
    out_shardings: Callable[[Any], Sequence[Any]] | None = None
    """Given the result's tree, the sharding that the user asked for each output, or None."""

    @property
    def constants(self) -> list[Any]:
        return [*self.program.constants, *[np.int32(0)] * self.is_poisoned]

    def function(self) -> Callable[..., list[Any]]:
        """A fresh closure: JAX keeps what it compiles for as long as the function object lives."""
        program, batch = self.program, self.batch
        first_constant = len(program.size_arguments.structs())
        last_constant = first_constant + len(program.constants)
        first_leaf = last_constant + self.is_poisoned

        def one(*flat: Any) -> list[Any]:
            poison = flat[last_constant] if self.is_poisoned else None
            constants = flat[first_constant:last_constant]
            return program(flat[:first_constant], constants, flat[first_leaf:], poison, bool(batch))

        def run(*flat: Any) -> list[Any]:
            if batch is None:
                return one(*flat)
            mapped = {*range(first_constant), *(first_leaf + i for i in batch.mapped)}
            if batch.is_stacked:
                axes = tuple(0 if i in mapped else None for i in range(len(flat)))
                return jax.vmap(one, axes, axis_size=batch.slots)(*flat)
            origins, *arguments = flat
            stacked = mapped - {first_leaf + i for i in batch.separate}
            return run_batch(
                one,
                arguments,
                stacked,
                origins,
                lambda: len(program.outputs) if batch.separate_results else 0,
            )

        return standing_for(self.original, run)

    def arguments(self) -> list[Any]:
        batch = self.batch

        def stacked(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return struct.update(shape=(batch.slots, *struct.shape)) if batch else struct

        def argument(i: int, leaf: jax.ShapeDtypeStruct) -> Any:
            if not batch or i not in batch.mapped:
                return leaf
            return [leaf] * batch.slots if i in batch.separate else stacked(leaf)

        origin = [jax.ShapeDtypeStruct((), np.int32)] if batch and not batch.is_stacked else []
        return [
            *map(stacked, origin),
            *map(stacked, self.program.size_arguments.structs()),
            *(
                jax.ShapeDtypeStruct(c.shape, c.dtype, sharding=placement(c))
                for c in self.constants
            ),
            *(argument(i, leaf) for i, leaf in enumerate(self.leaves)),
        ]

    def outline(self) -> Outline:
        effects, program = jax.make_jaxpr(self.function())(*self.arguments()).effects, self.program
        if program.conditions:  # a condition in a loop is reported through a reference
            effects = effects - {_jax.MAKES_A_REFERENCE}
        lengths = {name for out in program.outputs for n in out.shape for name in variables(n)}
        unbounded = (limit.ceiling is None for limit in program.reported.values())
        guesses = {*program.assumptions} - {*program.conditions.values()}
        on_data = bool(guesses or lengths & program.reported.keys() or any(unbounded))
        return Outline(
            program.out_tree, program.outputs, bool(effects), on_data, bool(program.conditions)
        )

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        if self.compiler_options:
            options["compiler_options"] = dict(self.compiler_options)
        function.__name__ = function.__qualname__ = self.name
        return jax.jit(function, **options)

    def lower(self, donated: Collection[int] = (), moved: int = 0) -> jax.stages.Lowered:
        """The program takes its first `moved` arguments last."""
        program, function, arguments = self.program, self.function(), self.arguments()
        usable = []
        # After a wrong guess the call runs again, and needs its arguments.
        if (
            donated
            and not program.may_run_again
            and (not self.batch or self.batch.separate_results)
        ):
            # JAX warns of a donation that no output can reuse, as when a cache outgrows it.
            outputs = jax.eval_shape(function, *arguments)
            if self.batch:
                outputs = [rows[0] for rows in outputs[: len(program.outputs)]]
            free = Counter((out.shape, out.dtype) for out in outputs)
            for i in donated:
                free[wanted := (self.leaves[i].shape, self.leaves[i].dtype)] -= 1
                if free[wanted] >= 0:
                    usable.append(len(arguments) - len(self.leaves) + i - moved)
        options = {"donate_argnums": usable, **self._placing_outputs(function, arguments)}
        if moved:
            in_order, arguments = function, _rotated(arguments, moved)
            function = standing_for(in_order, lambda *flat: in_order(*_rotated(flat, -moved)))
        lowered: jax.stages.Lowered = self.jit(function, **options).lower(*arguments)
        return lowered

    def _placing_outputs(
        self, function: Callable[..., Any], arguments: list[Any]
    ) -> dict[str, Any]:
        """The `out_shardings` that give each output the very `PartitionSpec` that `jit` would."""
        mesh = current_mesh()
        is_explicit = mesh is not None and mesh.are_all_axes_explicit
        if self.batch or not (self.out_shardings or is_explicit):
            return {}
        wanted: list[Any] = [None] * len(jax.eval_shape(function, *arguments))
        # Our masks put a result on an explicit mesh even if the user's own operations did not.
        for i in self.program.outputs_off_the_mesh if is_explicit else ():
            wanted[i] = jax.NamedSharding(mesh, jax.P())
        for i, given in enumerate(
            self.out_shardings(self.program.out_tree) if self.out_shardings else ()
        ):
            if isinstance(given, jax.NamedSharding) and not is_host_memory(given):
                wanted[i] = given
        return {"out_shardings": wanted}

    def compile(self, donated: Collection[int] = ()) -> Executable:
        def spelled() -> str:
            options = dict(self.compiler_options or {})
            call = self.name, self.arguments(), self.batch, [*donated], options, self.is_poisoned
            return self.program.spelled() + Speller()(call)

        # JAX writes a result's `PartitionSpec` in the style of the first argument's. So on a mesh
        # the user's leaves go first, and our sizes and constants last.
        is_on_a_mesh = any(isinstance(leaf.sharding, jax.NamedSharding) for leaf in self.leaves)
        moved = len(self.arguments()) - len(self.leaves) if is_on_a_mesh else 0
        with running_inline() if self.runs_inline else contextlib.nullcontext():
            compiled = disk.fetch(spelled, lambda: self.lower(donated, moved))
        call = in_own_order = _jax.quick_call(compiled)
        if moved:
            call = lambda *flat: in_own_order(*_rotated(flat, moved))  # noqa: E731
        if _jax.bytes_allocated(compiled) >= _BYTES_THAT_MAY_NOT_FIT:
            call = _WaitingOnce(call)
        executable = self.executable(call)
        return replace(executable, closes_over_a_ref=_jax.closes_over_a_ref(compiled))

    def executable(self, compiled: Callable[..., list[jax.Array]]) -> Executable:
        program = self.program
        return Executable(
            compiled,
            self.constants,
            program.size_arguments,
            program.out_tree,
            program.outputs,
            program.reported,
            program.assumptions,
            capacities=[leaf.shape for leaf in self.leaves],
            out_axes=[output.varying_axes for output in program.outputs],
        )


def _rotated(items: Sequence[Any], by: int) -> list[Any]:
    return [*items[by:], *items[:by]]


class _WaitingOnce:
    """Waits for an executable's results until one run has succeeded.

    A CPU reports running out of memory only when the results are read. Without the wait, that would
    be too late to run the call again at its exact shape.
    """

    def __init__(self, call: Callable[..., list[jax.Array]]) -> None:
        self._call = call
        self._has_fitted = False

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        outputs = self._call(*arguments)
        if not self._has_fitted:
            jax.block_until_ready(outputs)
            self._has_fitted = True
        return outputs
