"""`Derived`: a bucketed function's `jvp`, `vjp` or `vmap`, as a bucketed function of its own.

The user's function is transformed first, and the transformed function is then masked. In the other
order, garbage in the padding would turn cotangents to NaN, and custom derivatives would be lost.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ..._engine.arguments.call import Parameters
from ..._engine.arguments.layout import DeclaredDims
from ..._engine.arguments.leaves import aval, struct
from ..._engine.compiling.compiler import build_whole
from ..._engine.engine import Engine
from ..._engine.methods import Method
from ..._engine.methods.manual import Manual
from ..._engine.routing.description import Description
from ..._engine.routing.policy import OnMiss, Policy
from ..._errors import Fallback
from ..._jax import jit_key, transforms
from ..._jax.source import standing_for
from ..._program.trace import ArrayType, FlatFunction
from ..._sizes.expr import Expr, Var
from ..._sizes.spec import Axes, Spec, spell
from ..._tables import remember
from . import derivatives
from .derivatives import Positions
from .halves import compile_halves

Sizes = Mapping[str, int]

MOST_SHAPES = 1024
UNTRACEABLE = (TypeError, IndexError, ValueError)
"""What JAX raises for a function that needs concrete data, which the plain function may have."""

_DATA_SIZE = Fallback(
    "data-dependent size",
    "the result depends on a size that only the data gives; "
    "bucket the transformed function, as in `sb.bucketed(dims)(jax.grad(f))`",
)


class NotBucketed(Exception):
    """The plain function must run. With no `fallback`, `jit` would refuse the call too."""

    def __init__(self, fallback: Fallback | None) -> None:
        self.fallback = fallback


class Result(NamedTuple):
    """What a call at some sizes will return."""

    tree: Any
    types: tuple[ArrayType, ...]
    structs: Sequence[jax.ShapeDtypeStruct]
    has_effects: bool
    contexts: Callable[[], contextlib.AbstractContextManager[None]]
    """JAX's settings at the call."""
    has_conditions: bool
    is_on_a_mesh: bool


class Derived:
    """A function of a list of arrays. It has its own `Engine`, but shares the original's stats.

    The functions that `vmap`, `jvp`, `linearize` and `vjp` derive from it return lists. Each list
    has an entry for each leaf of the result, or for each argument, and None where there is no
    array. A tangent or cotangent that is zero is None too.
    """

    def __init__(
        self,
        parent: Engine,
        function: FlatFunction,
        inputs: Mapping[str, Axes],
        size_names: Sequence[str],
        methods: Sequence[Method],
        new_dimensions: Collection[str] = (),
        late: int = 0,
        description: Description | None = None,
        formulas: Mapping[str, Expr] | None = None,
    ) -> None:
        """The last `late` leaves arrive after the call; see `halves.py`."""
        self.formulas = formulas or {}
        """The dimensions that follow from the others, such as that of a cotangent of `x[1:]`."""
        self._function, self._inputs = function, inputs
        self._axes = list(inputs.values())
        self._size_names = size_names
        self._dimensions = {*size_names, *filter(None, itertools.chain(*self._axes))}
        parameters = Parameters.of_leaves(list(inputs), size_names)
        specs = {name: spell(axes) for name, axes in inputs.items() if any(axes)}
        policy = parent.definition.policy
        on_miss: OnMiss = "raise" if policy.own_on_miss == "raise" else "compile"
        definition = dataclasses.replace(
            parent.definition,
            function=standing_for(function, lambda *leaves, **sizes: function(leaves, sizes)),
            parameters=parameters,
            dims=DeclaredDims(specs, parameters),
            ladders=parent.router.ladders.unbounded_for(new_dimensions),
            methods=methods,
            returns="jax",
            policy=Policy(on_miss, policy.own_on_unsupported, is_supervised=False),
            is_derived=True,
        )
        build = functools.partial(compile_halves, late) if late else build_whole
        cache = parent.compiler.cache
        self.engine = Engine(definition, cache, build, description or parent.description)
        self.children: dict[Hashable, Derived] = {}
        self._results: dict[Hashable, Result | Fallback | None] = {}
        # Guesses at what the next call will need. A wrong guess costs time, but changes no result.
        self.batch_sizes: dict[Hashable, int | None] = {}
        """For each way of mapping, the length of the mapped axis, or None once it has changed."""
        self.cotangents: dict[Hashable, Positions] = {}
        """For the arguments that are differentiated, the results that last had a cotangent."""

    def result(self, leaves: Sequence[Any], sizes: Sizes) -> Result:
        """What a call returns, found with no compile. Raises `NotBucketed` for a fallback."""
        avals = [aval(leaf, "an argument") for leaf in leaves]
        key = (jit_key(), *sizes.values(), *avals)
        found = self._results.get(key, False)
        if found is False:
            found = self._find_result(avals, sizes)
            remember(self._results, key, found, MOST_SHAPES)
        if not isinstance(found, Result):
            raise NotBucketed(found)  # type: ignore[arg-type]
        return found

    def _find_result(self, avals: Sequence[Any], sizes: Sizes) -> Result | Fallback | None:
        with transforms.untransformed():
            call = self.engine.parameters.take_apart(tuple(map(struct, avals)), sizes)
            try:
                route, outline = self.engine.outline(call)
            except UNTRACEABLE:
                return None
        if outline is None:
            return route.fallback
        if outline.depends_on_data:
            return _DATA_SIZE
        structs = [
            jax.ShapeDtypeStruct(
                each.shape_at(route.all_sizes), each.dtype, weak_type=each.weak_type
            )
            for each in outline.outputs
        ]
        types, contexts = tuple(outline.outputs), route.signature.contexts
        is_on_a_mesh = len(route.devices) > 1 or any(x.sharding for x in route.signature.inputs)
        facts = outline.has_effects, contexts, outline.has_conditions, is_on_a_mesh
        return Result(outline.out_tree, types, structs, *facts)

    @property
    def shows_padding(self) -> bool:
        return self.engine.definition.methods[0].shows_padding

    def vmap(self, result: Result, dims: tuple[int | None, ...], varies: bool) -> "Derived":
        """The `vmap`, which returns two lists: the results mapped along axis 0, and the rest."""

        def mapped(leaves: Sequence[Any], sizes: Sizes) -> Any:
            return jax.vmap(
                lambda *xs: derivatives.split_by_dependence(self._function(xs, sizes)),
                dims,
                (0, None),
            )(*leaves)

        def make() -> Derived:
            name = next(self._new_names("batch")) if varies else None
            inputs = {
                path: axes if dim is None else (*axes[:dim], name, *axes[dim:])
                for (path, axes), dim in zip(self._inputs.items(), dims, strict=True)
            }
            out = self._out_axes(result)
            return self._derive(mapped, result, inputs, ([(name, *axes) for axes in out], out))

        return self._child(("vmap", result.types, dims, varies), make)

    def jvp(self, result: Result, wrt: Positions) -> "Derived":
        """The `jvp`, which also takes a tangent for each of `wrt`.

        It returns the two lists of `split_by_dependence`, and the tangents of the results.
        """
        count = len(self._axes)

        def pushed(leaves: Sequence[Any], sizes: Sizes) -> Any:
            function, primals = derivatives.partial(self._at(sizes), leaves[:count], wrt)
            moved, tangents, fixed = jax.jvp(function, primals, [*leaves[count:]], has_aux=True)
            return (moved, fixed), tangents

        return self._child(
            ("jvp", result.types, wrt), lambda: self._with_tangents(pushed, result, wrt)
        )

    def linearize(self, result: Result, wrt: Positions, in_halves: bool) -> "Derived":
        """As `jvp`, but the tangents arrive after the call. Without `in_halves` it takes none."""
        count = len(self._axes)

        def linearized(leaves: Sequence[Any], sizes: Sizes) -> Any:
            function, primals = derivatives.partial(self._at(sizes), leaves[:count], wrt)
            moved, push, fixed = jax.linearize(function, *primals, has_aux=True)
            return (moved, fixed), push(*leaves[count:]) if in_halves else [None] * len(moved)

        late = wrt if in_halves else ()
        return self._child(
            ("linearize", result.types, wrt, in_halves),
            lambda: self._with_tangents(linearized, result, late, len(late)),
        )

    def vjp(self, result: Result, wrt: Positions, given: Positions, in_halves: bool) -> "Derived":
        """The `vjp`, which also takes a cotangent for each of the `given` results.

        With `in_halves`, the cotangents arrive after the call. It returns the two lists of
        `split_by_dependence`, and a cotangent for each of `wrt`.
        """
        count = len(self._axes)

        def pulled(leaves: Sequence[Any], sizes: Sizes) -> Any:
            function = self._at(sizes)
            return derivatives.pulled_back(function, leaves[:count], wrt, given, leaves[count:])

        def make() -> Derived:
            out = self._out_axes(result)
            inputs = self._inputs_plus("cotangent", [out[i] for i in given])
            axes = (out, out), [self._axes[i] for i in wrt]
            return self._derive(pulled, result, inputs, axes, len(given) * in_halves)

        return self._child(("vjp", result.types, wrt, given, in_halves), make)

    def _at(self, sizes: Sizes) -> derivatives.Function:
        return lambda leaves: self._function(leaves, sizes)

    def _child(self, key: Hashable, make: Callable[[], "Derived"]) -> "Derived":
        return self.children.get(key) or self.children.setdefault(key, make())

    def _with_tangents(
        self, function: FlatFunction, result: Result, of: Positions, late: int = 0
    ) -> "Derived":
        inputs, out = (
            self._inputs_plus("tangent", [self._axes[i] for i in of]),
            self._out_axes(result),
        )
        return self._derive(function, result, inputs, ((out, out), out), late)

    def _derive(
        self,
        function: FlatFunction,
        result: Result,
        inputs: Mapping[str, Axes],
        out: Any,
        late: int = 0,
    ) -> "Derived":
        """`out` has a list of axes for each list in the result. Only `pad_to_bucket` needs it."""
        function, methods = (
            standing_for(self._function, function),
            self.engine.definition.methods,
        )
        if isinstance(manual := methods[0], Manual):
            fill = {path: manual.fill_of(path) for path in self._inputs}
            methods = [dataclasses.replace(manual, out=_specs(out), fill=fill)]
        new = {*filter(None, itertools.chain(*inputs.values()))} - self._dimensions
        lengths = {name: size for size, name in self._length_names(result).items() if name in new}
        known = {n: size for n, size in lengths.items() if n and size.variables <= self._dimensions}
        names, formulas = self._size_names, {**self.formulas, **known}
        return Derived(self.engine, function, inputs, names, methods, new, late, None, formulas)

    def _inputs_plus(self, role: str, more: Iterable[Axes]) -> dict[str, Axes]:
        """The inputs, followed by `more` under names such as "tangent 3"."""
        numbered = enumerate(more, len(self._inputs))
        return {**self._inputs, **{f"{role} {i}": axes for i, axes in numbered}}

    def _out_axes(self, result: Result) -> list[Axes]:
        names = self._length_names(result)
        return [tuple(names[size] for size in each.shape) for each in result.types]

    def _length_names(self, result: Result) -> dict[Any, str | None]:
        """The dimension name of each length in the result, or None for a fixed length.

        A length such as `n - 1` gets a new dimension, since a cotangent's spec must name that axis.
        """
        names: dict[Any, str | None] = {Var(name): name for name in self._dimensions}
        unused = self._new_names("result")
        for size in (size for each in result.types for size in each.shape):
            if size not in names:
                names[size] = None if isinstance(size, int) else next(unused)
        return names

    def _new_names(self, stem: str) -> Any:
        names = itertools.chain([stem], (f"{stem}{i}" for i in itertools.count(2)))
        return (name for name in names if name not in self._dimensions)


def _specs(axes: Any) -> Any:
    if isinstance(axes, tuple):
        return tuple(map(_specs, axes))
    return [Spec.parse(spell(each), "the result") for each in axes]
