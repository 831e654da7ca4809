"""`f.explain`: what a call would do, found without compiling anything."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._arguments.call import Call
from .._errors import CannotMask, Fallback
from .._observe.stats import waste
from .._runtime.builder import trace_only
from .._runtime.dispatcher import Dispatcher
from .._runtime.router import Route
from .._sizes.spec import spell
from .._tracing.trace import concrete_trace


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
    """What the function's own Python found out about the sizes. Others get another executable."""
    fallback: Fallback | None
    is_compiled: bool

    def __str__(self) -> str:
        def listed(values: Mapping[str, object], template: str = "{}={}") -> str:
            return ", ".join(template.format(*item) for item in values.items()) or "none"

        lines = {
            "spec": listed(self.spec, '{}: "{}"'),
            "sizes": listed(self.sizes),
            "bucket": listed(self.bucket) if self.bucket else "none: it runs at its exact shape",
            "padding": f"{self.waste:.0%}",
            "guards": "; ".join(self.guards),
            "fallback": str(self.fallback or ""),
            "compiled": "yes" if self.is_compiled else "not yet",
        }
        return "\n".join([self.name, *(f"  {k:9}{text}" for k, text in lines.items() if text)])


def explain(dispatcher: Dispatcher, call: Call) -> Explanation:
    router = dispatcher.router
    signature, sizes = router.identify(call)
    route = router.route(signature, sizes, call.leaves)
    if route.variant and not signature.ready(route.key):
        try:
            trace_only(route)
        except CannotMask as error:
            route = Route(signature, sizes, fallback=error.fallback)
    if route.variant is None:  # an error of the function's own is not a fallback
        concrete_trace(signature.function, signature.inputs, sizes)

    useful = signature.elements(sizes)
    guards = route.variant.guards if route.variant else ()
    return Explanation(
        name=dispatcher.tally.name,
        spec={signature.layout.paths[i]: spell(axes) for i, axes in signature.axes.items()},
        sizes=sizes,
        bucket=route.lengths if route.bucket else None,
        waste=waste(useful, signature.elements(route.lengths) - useful),
        guards=tuple(f"{guard} at {guard.source}" for guard in guards if guard.source),
        fallback=route.fallback,
        is_compiled=signature.ready(route.key) is not None,
    )
