"""Compiles a program for one bucket."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax

from .._jax.source import standing_for
from .._masking.program import SizeArguments
from .._observe.tally import Rungs, Tally
from .._sizes.region import Guard
from .._tracing.trace import ArrayType

clock = itertools.count()


class Program(Protocol):
    """A function of padded arrays. `out_tree` and `outputs` are known once it has been traced."""

    size_arguments: SizeArguments
    constants: Sequence[jax.Array]
    out_tree: Any
    outputs: Sequence[ArrayType]
    reported: Sequence[str]
    """The data sizes that follow the outputs, in one vector."""
    assumptions: Sequence[Guard]
    poison: jax.Array | None
    """For `sb.check`: which poison to put in all padding that is not known to be zero."""

    def __call__(
        self, sizes: Sequence[Any], constants: Sequence[Any], leaves: Sequence[Any], /
    ) -> list[Any]: ...


@dataclass(eq=False)
class Executable:
    """A compiled program, and what it takes to call it. It holds nothing of the user's function."""

    compiled: Callable[..., list[jax.Array]] | None
    """None once it has left the cache, so that whoever still points here keeps nothing alive."""
    constants: Sequence[jax.Array]
    size_arguments: SizeArguments
    rooms: Sequence[tuple[int, ...]]
    """The padded shape of each argument leaf."""
    elements: int
    """In the padded leaves that vary."""
    out_tree: Any
    outputs: Sequence[ArrayType]
    out_axes: Sequence[tuple[int, ...]]
    """The varying axes of each output."""
    reported: Sequence[str]
    assumptions: Sequence[Guard]
    label: Rungs
    tally: Tally
    last_used: int = field(default_factory=clock.__next__)

    def release(self) -> None:
        self.compiled, self.constants = None, ()
        self.tally.executables -= 1


@dataclass(frozen=True)
class Batch:
    """`count` examples in one run, each with its own sizes and its own `mapped` leaves."""

    count: int
    mapped: tuple[int, ...]


def flat_function(
    program: Program, original: Callable[..., Any], batch: Batch | None = None
) -> Callable[..., list[Any]]:
    """A fresh closure: JAX keeps what it compiles for as long as the function object lives."""
    first_constant = program.size_arguments.count
    first_leaf = first_constant + len(program.constants)

    def run(*flat: Any) -> list[Any]:
        def one(*flat: Any) -> list[Any]:
            return program(
                flat[:first_constant], flat[first_constant:first_leaf], flat[first_leaf:]
            )

        if batch is None:
            return one(*flat)
        mapped = {*range(first_constant), *(first_leaf + i for i in batch.mapped)}
        axes = tuple(0 if i in mapped else None for i in range(len(flat)))
        return jax.vmap(one, axes, axis_size=batch.count)(*flat)

    return standing_for(original, run)


def argument_structs(
    program: Program, leaves: Sequence[jax.ShapeDtypeStruct], batch: Batch | None = None
) -> list[jax.ShapeDtypeStruct]:
    def stacked(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return struct.update(shape=(batch.count, *struct.shape)) if batch else struct

    return [
        *map(stacked, program.size_arguments.structs()),
        *(
            jax.ShapeDtypeStruct(c.shape, c.dtype, sharding=c.sharding if c.committed else None)
            for c in program.constants
        ),
        *(stacked(s) if batch and i in batch.mapped else s for i, s in enumerate(leaves)),
    ]


def compile_flat(
    function: Callable[..., list[Any]],
    structs: Sequence[jax.ShapeDtypeStruct],
    donated: Collection[int],
) -> Any:
    """`donated` counts from the end, where the leaves are."""
    usable = []
    if donated:  # JAX warns of a donation that no output can reuse, as when a cache outgrows it
        free = Counter((out.shape, out.dtype) for out in jax.eval_shape(function, *structs))
        for index in donated:
            free[wanted := (structs[index].shape, structs[index].dtype)] -= 1
            if free[wanted] >= 0:
                usable.append(len(structs) + index)
    return jax.jit(function, donate_argnums=usable).lower(*structs).compile()
