"""Builds the executable for a route, through the cache."""

from collections.abc import Sequence

import jax

from .._observe import compiles
from .._observe.tally import Tally
from .._sizes.expr import Expr
from .cache import Cache
from .exact import ExactProgram
from .executable import Executable, Program, argument_structs, compile_flat, flat_function
from .router import Route


def program_for(route: Route) -> Program:
    if route.variant and route.variant.program and route.bucket:
        return route.variant.program(route.bucket)
    return ExactProgram(route.signature.function, route.sizes)


def trace_only(route: Route) -> None:
    """Raise what building would, short of compiling."""
    program = program_for(route)
    structs = argument_structs(program, route.signature.structs(route.lengths))
    jax.eval_shape(flat_function(program, route.signature.function), *structs)


def build(
    route: Route, program: Program, tally: Tally, donated: Sequence[int], keeps_padding: bool
) -> Executable:
    signature = route.signature
    leaves = signature.structs(route.lengths)
    function = flat_function(program, signature.function, route.batch)
    # After a wrong assumption the call runs again, and needs its arguments.
    from_end = [] if program.assumptions or route.batch else [i - len(leaves) for i in donated]
    compiled = compile_flat(function, argument_structs(program, leaves, route.batch), from_end)

    axes = [
        tuple(axis for axis, size in enumerate(output.shape) if isinstance(size, Expr))
        for output in program.outputs
    ]
    if keeps_padding and route.sizes and (route.variant is None or route.variant.has_fixed_sizes):
        axes = signature.probe_varying_axes(route.sizes) or axes
    return Executable(
        compiled=compiled,
        constants=program.constants,
        size_arguments=program.size_arguments,
        rooms=[leaf.shape for leaf in leaves],
        elements=signature.elements(route.lengths),
        out_tree=program.out_tree,
        outputs=program.outputs,
        out_axes=axes,
        reported=program.reported,
        assumptions=program.assumptions,
        label=route.label,
        tally=tally,
    )


class Builder:
    def __init__(self, cache: Cache, tally: Tally, keeps_padding: bool) -> None:
        self._cache = cache
        self._tally = tally
        self._keeps_padding = keeps_padding

    def fetch(self, route: Route) -> Executable:
        signature = route.signature

        def counted_build() -> Executable:
            with signature.contexts(), compiles.counted(self._tally, route.label):
                program = program_for(route)
                return build(route, program, self._tally, signature.donated, self._keeps_padding)

        key = signature.serial, route.key
        executable = self._cache._fetch(key, counted_build, is_fallback=route.fallback is not None)
        signature.keep(route.key, executable)
        return executable
