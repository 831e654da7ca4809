"""The entry to a bucketed function: finds the call's plan, and runs it."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.call import Call
from .._arguments.form import Form, Parameters
from .._arguments.leaves import loose_fingerprints
from .._jax import ArrayImpl, flatten, jit_is_disabled, outside_any_trace, trace_context
from .._jax.source import standing_for
from .._padded import Padded, unpadded
from .._tracing import datasize
from .dispatcher import Dispatcher
from .follower import Follower
from .plan import AssumptionFailed, Plan
from .router import remember

_ARRAYS = frozenset([np.ndarray, ArrayImpl, Padded])
_MOST_FORMS = 256
_MOST_PLANS = 4096
_MOST_FINGERPRINTS = 2**18  # over all plans, so that a large tree of weights gets fewer


class Engine:
    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, dispatcher: Dispatcher
    ) -> None:
        self.function = function
        self.parameters = parameters
        self.dispatcher = dispatcher
        self.plans: dict[Hashable, Plan | Follower] = {}
        self._forms: dict[Hashable, Form] = {}
        self.call_transformed: Callable[[Call], Any] = self._call_plainly
        dispatcher.learner.on_change = self.plans.clear

    def form(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Form:
        key = (len(args), *kwargs) if kwargs else len(args)
        if (form := self._forms.get(key)) is None:
            form = Form(self.parameters, len(args), list(kwargs))
            remember(self._forms, key, form, _MOST_FORMS)
        return form

    def take_apart(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        form = self.form(args, kwargs)
        dynamic, static, sizes = form.split(args, kwargs)
        leaves, tree = flatten(dynamic)
        return Call(form, tree, leaves, static, sizes)

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if not outside_any_trace():
            return self.call_transformed(self.take_apart(args, kwargs))
        form = (not kwargs and self._forms.get(len(args))) or self.form(args, kwargs)
        dynamic, static, sizes = (args, (), ()) if form.is_plain else form.split(args, kwargs)
        # Bare arrays need no tree. Each step that is saved here shows in a tiny call.
        leaves, tree = (
            ([*dynamic], None) if _ARRAYS.issuperset(map(type, dynamic)) else flatten(dynamic)
        )
        key = (form, tree, static, sizes, *loose_fingerprints(leaves))
        try:
            plan = self.plans.get(key)
        except TypeError:
            form.require_hashable(static)
            raise
        if isinstance(plan, Follower):
            plan = plan.plan_for(leaves)
        if plan is not None and plan.context == trace_context():
            # In this order, since an eviction clears them in the other.
            constants, compiled = plan.executable.constants, plan.executable.compiled
            if compiled is not None:
                try:
                    result = plan.run(compiled, constants, leaves)
                except AssumptionFailed:
                    pass
                else:
                    plan.count(hits=1)
                    return result
        return self._call_unplanned(
            Call(form, tree or flatten(dynamic)[1], leaves, static, sizes), key
        )

    def _call_unplanned(self, call: Call, key: tuple[Any, ...]) -> Any:
        leaves = call.leaves
        if jit_is_disabled() or jax.Ref in map(type, leaves):
            return self.call_transformed(call)
        has_padded = Padded in map(type, leaves)

        def keep(plan: Plan) -> None:
            kept = Follower(plan, leaves, call.form.slots.sizes) if has_padded else plan
            remember(self.plans, key, kept, min(_MOST_PLANS, _MOST_FINGERPRINTS // len(key)))

        return self.dispatcher.run(call, () if has_padded else key[4:], keep)

    def _call_plainly(self, call: Call) -> Any:
        """Under a transformation, shapes are the business of whoever compiles the whole."""
        sizes = dict(zip(call.form.slots.sizes, call.given_sizes, strict=True))
        leaves = [*map(unpadded, call.leaves)]
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if is_traced and datasize.current.get() is None:
            call.form.require_hashable(call.static)
            try:
                return self._jitted(leaves, call._replace(leaves=()))
            except datasize.NeedsData:  # `grad` has concrete data to offer, but not through `jit`
                pass
        # With no tracer among the arguments one may be in the closure, so nothing is cached.
        arrays = [leaf if isinstance(leaf, jax.Ref) else jnp.asarray(leaf) for leaf in leaves]
        return call.flat_function(self.function)(arrays, sizes)

    @functools.cached_property
    def _jitted(self) -> Callable[..., Any]:
        function = self.function

        def plain(leaves: list[Any], call: Call) -> Any:
            sizes = dict(zip(call.form.slots.sizes, call.given_sizes, strict=True))
            return call.flat_function(function)(leaves, sizes)

        return jax.jit(standing_for(function, plain), static_argnums=1)
