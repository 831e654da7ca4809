"""A call under `grad`, `vjp`, `jvp`, `linearize` or `vmap`, or any stack of them.

Each transformation is taken off the arguments and put on the function, innermost first:

    vmap(grad(f))(xs)    f is called on gradient tracers, which hold vmap's
                         f's vjp is called on vmap's tracers, which hold arrays
                         the vmap of f's vjp is called on arrays: an ordinary bucketed call

Inside `jit`, and wherever there is doubt, the plain function runs.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._engine.arguments.call import Call
from ..._engine.arguments.leaves import aval, struct
from ..._engine.engine import Engine
from ..._engine.methods.manual import Manual
from ..._engine.routing.policy import warming
from ..._engine.routing.signature import Signature
from ..._errors import CompileForbiddenError, Fallback
from ..._jax import jit_is_disabled, jit_key, outside_any_trace, transforms
from ..._jax.guards import own_transfers, results_are_checked, transfers_are_guarded
from ..._jax.transforms import Transformation
from ..._observe import compiles
from ..._program.reach import reachable
from ..._tables import remember
from .derivatives import Positions, merged, present, with_gaps
from .derived import MOST_SHAPES, UNTRACEABLE, Derived, NotBucketed, Result, Sizes
from .outer_jit import OuterJits

_WAY_OUT = "bucket the transformed function, as in `sb.bucketed(dims)(jax.grad(f))`"
_CLOSURE = Fallback("closed-over tracer", f"pass the traced value as an argument, or {_WAY_OUT}")
_EFFECTS = Fallback("effects under grad", f"a callback or a print might run twice; {_WAY_OUT}")
_NAMED_AXIS = Fallback("named axis", f"it is called under a `vmap` with an `axis_name`; {_WAY_OUT}")
_REF = Fallback("Ref", "an argument is a `jax.Ref`; pass an array and return the new one")


class Transformed:
    """Serves the calls of one bucketed function that are made under a JAX trace."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._roots: weakref.WeakKeyDictionary[Signature, Derived | None]
        self._roots = weakref.WeakKeyDictionary()
        """The function as each signature calls it; None if it closes over a tracer."""
        self._known: dict[Hashable, Derived] = {}
        self._outer_jits = OuterJits()

    def __call__(self, call: Call) -> Any:
        if not transforms.is_eager() or jit_is_disabled():
            if fallback := self._outer_jits.note(call):
                self._engine.definition.accept(fallback)
            return self._engine.plain(call)
        try:
            root = self._root(call)
        except NotBucketed as refusal:
            fallback = refusal.fallback
        else:
            return _apply(root, call.leaves, call.sizes)
        return _call_unbucketed(self._engine, call, fallback)

    def derived(self) -> Iterator[Derived]:
        """Every function that has been derived."""
        waiting = [*filter(None, self._roots.values())]
        while waiting:
            yield (derived := waiting.pop())
            waiting += derived.children.values()

    def clear(self) -> None:
        """Forget every trace and executable, of the function and of those derived from it."""
        for derived in self.derived():
            derived.engine.clear()
        self._roots.clear()
        self._known.clear()
        self._engine.clear()

    def _root(self, call: Call) -> Derived:
        if transforms.has_named_axes():
            raise NotBucketed(_NAMED_AXIS)
        try:
            avals = [aval(leaf, "an argument") for leaf in call.leaves]
            key = (call.form, call.tree, call.static, call.given_sizes, jit_key(), *avals)
            root = self._known.get(key)
        except TypeError:  # the plain function says what is wrong with the argument
            raise NotBucketed(None) from None
        # If no argument is a tracer, the closure may hold one, so look there at every call.
        if root is None or not any(map(_is_tracer, call.leaves)):
            function = self._engine.definition.flat_function(call)
            if any(map(transforms.is_live_tracer, reachable(function))):
                raise NotBucketed(_CLOSURE)
            if root is None:
                root = self._find_root(call, function, avals)
                remember(self._known, key, root, MOST_SHAPES)
        return root

    def _find_root(self, call: Call, function: Any, avals: Sequence[Any]) -> Derived:
        if any(isinstance(leaf, jax.Ref) for leaf in call.leaves):
            raise NotBucketed(_REF)
        engine, structs = self._engine, [*map(struct, avals)]
        try:
            signature, _ = engine.router.signatures.identify(call._replace(leaves=structs))
        except ValueError as error:  # the plain function needs no spec and no ladder
            raise NotBucketed(Fallback("spec", str(error))) from None
        if signature not in self._roots:
            has_tracer = _captures_a_tracer(engine, call._replace(leaves=structs))
            self._roots[signature] = (
                None if has_tracer else self._new_root(signature, function, call)
            )
        if (root := self._roots[signature]) is None:
            raise NotBucketed(_CLOSURE)
        return root

    def _new_root(self, signature: Signature, function: Any, call: Call) -> Derived:
        paths, methods = signature.paths, self._engine.definition.methods
        if isinstance(manual := methods[0], Manual):
            fill = dict(zip(paths, map(manual.fill_of, signature.subject.arguments), strict=True))
            methods = [dataclasses.replace(manual, fill=fill)]
        inputs = {
            path: signature.axes.get(i) or (None,) * len(signature.inputs[i].shape)
            for i, path in enumerate(paths)
        }
        return Derived(
            self._engine,
            function,
            inputs,
            call.form.roles.sizes,
            methods,
            description=signature.description,
        )


def _is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _captures_a_tracer(engine: Engine, call: Call) -> bool:
    """Whether a trace shows a closed-over tracer. A library may hide one from `reachable`."""
    if engine.definition.methods[0].shows_padding:
        return False  # it cannot be traced without its padding
    function, sizes = engine.definition.flat_function(call), call.sizes
    try:
        jaxpr = jax.make_jaxpr(lambda leaves: function(leaves, sizes))(call.leaves)
    except UNTRACEABLE:
        return False
    return any(map(_is_tracer, jaxpr.consts))


def _apply(function: Derived, leaves: Sequence[Any], sizes: Sizes) -> Any:
    """Call a function under whatever trace is current."""
    engine = function.engine
    if outside_any_trace():
        return engine.call(tuple(leaves), sizes)
    if transforms.has_named_axes() or not transforms.is_eager():
        return engine.plain(engine.parameters.take_apart(tuple(leaves), sizes))
    transformation = Transformation()
    values, tags = transformation.unwrap(leaves)
    rule = _vmap if transformation.is_vmap else _jvp if transformation.is_jvp else _linearize
    try:
        with transformation.outside():
            result = function.result(leaves, sizes)
            if all(tag is None for tag in tags):
                return _apply(function, values, sizes)
            outputs, out_tags = rule(transformation, function, result, values, tags, sizes)
    except NotBucketed as refusal:
        fallback = refusal.fallback
    else:
        return result.tree.unflatten(map(transformation.wrap, outputs, out_tags))
    call = engine.parameters.take_apart(tuple(leaves), sizes)
    return _call_unbucketed(engine, call, fallback)


def _call_unbucketed(engine: Engine, call: Call, fallback: Fallback | None) -> Any:
    """Run and count the plain function, which compiles at each size."""
    policy, name = engine.definition.policy, engine.tally.name
    if fallback:
        policy.check_may_fall_back(name, fallback)
        if policy.on_miss == "raise":
            raise CompileForbiddenError(f'{name} must compile, but on_miss is "raise": {fallback}')
    with compiles.falling_back(engine.tally) if fallback else contextlib.nullcontext():
        result = engine.plain(call)
    engine.count_unbucketed({}, fallback)
    return result


def _vmap(
    _: Transformation,
    function: Derived,
    result: Result,
    values: list[Any],
    tags: list[Any],
    sizes: Sizes,
) -> tuple[list[Any], list[Any]]:
    dims = tuple(tags)
    length = next(x.shape[dim] for x, dim in zip(values, dims, strict=True) if dim is not None)
    # The mapped axis is padded only once it has been seen to change, or is to be warmed.
    first = function.batch_sizes.setdefault(dims, length)
    has_changed = first != length and function.engine.definition.policy.on_miss != "raise"
    varies = first is None or has_changed or "batch" in (warming.get() or ())
    varies = varies and not function.shows_padding
    if varies:
        function.batch_sizes[dims] = None
        try:
            function.vmap(result, dims, True).result(values, sizes)
        except NotBucketed:
            varies = False
    pair = _apply(function.vmap(result, dims, varies), values, sizes)
    return merged(pair), [None if each is None else 0 for each in pair[0]]


def _jvp(
    _: Transformation,
    function: Derived,
    result: Result,
    values: list[Any],
    tags: list[Any],
    sizes: Sizes,
) -> tuple[list[Any], list[Any]]:
    wrt = present(tags)
    pair, tangents = _apply(function.jvp(result, wrt), [*values, *(tags[i] for i in wrt)], sizes)
    return merged(pair), tangents


def _linearize(
    transformation: Transformation,
    function: Derived,
    result: Result,
    values: list[Any],
    tags: list[Any],
    sizes: Sizes,
) -> tuple[list[Any], list[Any]]:
    """Run the function now, and record its derivative for JAX to call or to transpose."""
    wrt = present(tags)
    derivative = _Derivative(function, result, values, sizes, wrt)
    pair = derivative.start(transformation.is_vjp)
    tangents = transformation.record(derivative, [tags[i] for i in wrt]) if derivative.moved else []
    return merged(pair), with_gaps(derivative.moved, tangents, len(result.structs))


class _Derivative:
    """The derivative of one call: from tangents of the arguments `wrt` to those of `moved`.

    On ordinary arrays, the derivative is the second half of the call's own program; see
    `halves.py`. Under a further transformation the residuals would have to be transformed too, so
    the derivative is recomputed from the arguments.
    """

    def __init__(
        self, function: Derived, result: Result, values: Sequence[Any], sizes: Sizes, wrt: Positions
    ) -> None:
        self._function, self._result, self._sizes, self._wrt = function, result, sizes, wrt
        self._kind = wrt, result.types
        self.residuals = [*filter(_is_tracer, values)]
        self._values = [None if _is_tracer(value) else value for value in values]
        self._second_half: Callable[[Sequence[Any]], Any] | None = None
        self._given: Positions | None = None
        """The results whose cotangents the second half takes. If None, it takes tangents."""

    def start(self, is_vjp: bool) -> Any:
        """The call's results: those that have tangents, and those that do not."""
        given, values = None, self._arguments(self.residuals)
        if is_vjp:
            guess = self._function.cotangents.get(self._kind) or _likely_cotangents(self._result)
            given = guess if self._can_split() else ()
        try:
            pair, self._second_half = self._first_half(values, given)
        except NotBucketed:
            if not given:
                raise
            # A result such as a `while_loop`'s has no gradient, which matters only if it is used.
            pair, self._second_half = self._first_half(values, given := ())
        self._given, self.moved = given, present(pair[0])
        self.out_avals = [jax.typeof(pair[0][i]).to_tangent_aval() for i in self.moved]
        return pair

    def __call__(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        found = None
        if self._second_half and self._given is None and outside_any_trace():
            found = self._second_half(tangents)
        if found is None:
            jvp = self._function.jvp(self._result, self._wrt)
            found = self._recompute(jvp, [*self._arguments(residuals), *tangents])
        return [
            np.zeros(like.shape, like.dtype) if found[i] is None else found[i]
            for i, like in zip(self.moved, self.out_avals, strict=True)
        ]

    def transposed(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        given = tuple([self.moved[i] for i in present(cotangents)])
        cotangents = [each for each in cotangents if each is not None]
        if not given:
            return [None] * len(self._wrt)
        found, arguments, second_half = None, self._arguments(residuals), self._second_half
        if self._can_split():
            if given != self._given:
                self._function.cotangents[self._kind], second_half = given, None
                with contextlib.suppress(NotBucketed), self._result.contexts():
                    _, second_half = self._first_half(arguments, given)
            found = second_half and second_half(cotangents)
        if found is None:
            vjp = self._function.vjp(self._result, self._wrt, given, in_halves=False)
            found = self._recompute(vjp, [*arguments, *cotangents])
        return list(found)

    def _first_half(self, values: Sequence[Any], given: Positions | None) -> tuple[Any, Any]:
        function, result, in_halves = self._function, self._result, self._can_split()
        if given is None:
            first = function.linearize(result, self._wrt, in_halves)
            late = [struct(aval(values[i], "an argument")) for i in self._wrt if in_halves]
        else:
            first = function.vjp(result, self._wrt, given, in_halves)
            late = [result.structs[i] for i in given]
        whole = first.result([*values, *late], self._sizes)
        if whole.has_effects:
            raise NotBucketed(_EFFECTS)
        early, rest = _apply(first, [*values, *late], self._sizes)
        if not late:
            return early, None
        early_tree, late_tree = whole.tree.children()
        shapes = [each.shape for each in whole.structs[len(result.structs) :]]

        def second_half(arrived: Sequence[Any]) -> Any:
            with own_transfers() if transfers_are_guarded() else contextlib.nullcontext():
                outputs = rest(arrived, shapes, first.engine.transfers)
            return None if outputs is None else late_tree.unflatten(outputs)

        return early_tree.unflatten(early), second_half

    def _recompute(self, function: Derived, leaves: Sequence[Any]) -> Any:
        """Recompute the derivative, under the call's JAX settings unless they hide a named axis."""
        with contextlib.nullcontext() if transforms.has_named_axes() else self._result.contexts():
            return _apply(function, leaves, self._sizes)[1]

    def _arguments(self, residuals: Sequence[Any]) -> list[Any]:
        traced = iter(residuals)
        return [next(traced) if value is None else value for value in self._values]

    def _can_split(self) -> bool:
        """Whether the program may be compiled in two halves.

        Not under `jax_debug_nans`, which would report the garbage in the residuals' padding. Not if
        its rules have conditions, since only a whole program reports whether they held. And not on
        a mesh, where the second half would be compiled before the shardings of its arguments are
        known.
        """
        needs_whole = self._result.has_conditions or self._result.is_on_a_mesh
        return outside_any_trace() and not (results_are_checked() or needs_whole)


def _likely_cotangents(result: Result) -> Positions:
    """The first scalar is usually the loss, and the rest auxiliary."""
    floats = tuple(i for i, x in enumerate(result.structs) if jnp.issubdtype(x.dtype, np.inexact))
    return next(((i,) for i in floats if not result.structs[i].shape), floats)
