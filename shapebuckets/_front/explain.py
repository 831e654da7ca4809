"""`f.explain`, `f.lower` and `f.eval_shape`: what a call would do, found with no compile."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from .._engine.arguments.call import Call
from .._engine.arguments.leaves import aval, struct
from .._engine.engine import Engine
from .._errors import CannotMask, Fallback
from .._observe.stats import waste
from .._program.concrete import needs_data
from .._sizes.spec import spell


@dataclass(frozen=True)
class Explanation:
    """`print` it for a summary."""

    name: str
    spec: Mapping[str, str]
    """The spec of each array that varies, as given or as inferred so far."""
    sizes: Mapping[str, int]
    bucket: Mapping[str, int] | None
    """The padded length of each dimension; None if the call runs at its exact shape."""
    waste: float
    """The share of elements, in the arguments that vary, that are padding."""
    guards: tuple[str, ...]
    """The guards that tracing recorded. Sizes that fail them get another executable."""
    fallback: Fallback | None
    is_compiled: bool
    method: str = "symbolic"
    """`"symbolic"`, `"template"` or `"exact"`; `"manual"` for `pad_to_bucket`."""
    why_template: Fallback | None = None
    """For a template: what in the function needs a real int, and how to write it without."""

    def __str__(self) -> str:
        def listed(values: Mapping[str, object], template: str = "{}={}") -> str:
            return ", ".join(template.format(*item) for item in values.items()) or "none"

        lines = {
            "spec": listed(self.spec, '{}: "{}"'),
            "sizes": listed(self.sizes),
            "bucket": listed(self.bucket) if self.bucket else "none: it runs at its exact shape",
            "method": self.method,
            "because": str(self.why_template or ""),
            "padding": f"{self.waste:.0%}",
            "guards": "; ".join(self.guards),
            "fallback": str(self.fallback or ""),
            "compiled": "yes" if self.is_compiled else "not yet",
        }
        return "\n".join([self.name, *(f"  {k:9}{text}" for k, text in lines.items() if text)])


def explain(engine: Engine, call: Call) -> Explanation:
    route = engine.router.route_with_data_sizes(call)
    route = engine.compiler.promoted(route) or route
    signature, lengths = route.signature, dict(route.bucket.rungs)
    useful = signature.elements(route.sizes)
    is_compiled = engine.compiler.is_compiled(route)
    if route.is_exact:
        needs_data(signature.subject, route.sizes)  # raises the function's own error
    elif not is_compiled:
        try:
            source = engine.compiler.source(route)
            jax.eval_shape(source.function(), *source.arguments())
        except CannotMask as error:
            engine.router.route_past_unmaskable(route, error, call.leaves)
            return explain(engine, call)
    return Explanation(
        name=engine.tally.name,
        spec={signature.paths[i]: spell(axes) for i, axes in signature.axes.items()},
        sizes=route.sizes,
        bucket=None if route.is_exact else lengths,
        waste=waste(useful, signature.elements(lengths) - useful),
        guards=tuple(f"{g} at {g.source}" for g in route.variant.guards if g.source),
        fallback=route.fallback,
        is_compiled=is_compiled,
        why_template=route.refusals[-1].fallback if route.is_for_one_size else None,
        method=route.variant.method.name,
    )


def lower(engine: Engine, call: Call) -> jax.stages.Lowered:
    route = engine.router.route_with_data_sizes(call)
    while True:
        try:
            return engine.compiler.source(route).lower(route.signature.donated)
        except CannotMask as error:
            route = engine.router.route_past_unmaskable(route, error, call.leaves)


def eval_shape(engine: Engine, call: Call) -> Any:
    structs = [struct(aval(leaf, "an argument")) for leaf in call.leaves]
    return jax.eval_shape(lambda x: engine.plain(call._replace(leaves=x)), structs)
