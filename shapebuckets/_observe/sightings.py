"""One compile, in the user's terms: whose it is, and which line led to it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal, NamedTuple, TypeAlias

from .._errors import Fallback
from .._jax.compiling import Compiling, compiling_now, operation_name
from .._jax.mapped import pmapped
from .._jax.source import BELOW, USER, Place, current_place, definition_of, owner_of
from .._sizes.spec import Axes
from .changes import Aspect, Facts, Identity, Topic, facts_of
from .filtered import see_through_filter_jit
from .outlines import Outline, outline
from .tally import Tally

Kind: TypeAlias = Literal["jit", "pmap", "eager", "bucketed"]


class ModeBucket(NamedTuple):
    """The process-wide mode compiles a bucket in place of what JAX would have compiled."""

    bucket: str


EXACT_BY_CHOICE: Final = "exact by choice"
HOT: Final = "hot"
Reason: TypeAlias = Fallback | ModeBucket | Literal["exact by choice", "hot"] | None
"""What the process-wide mode has to say about a compile."""

IN_FALLBACK = "in its fallback"
"""In place of a bucket, for what JAX compiles while a bucketed function runs as plain code."""


class Origin(NamedTuple):
    """Compiles of one origin are one row of the report."""

    kind: Kind
    place: Place
    name: str = ""
    """The function that was compiled. It is empty for eager code, where a line is one row."""
    definition: Place = Place()


@dataclass(frozen=True)
class Sighting:
    origin: Origin
    operation: str
    """JAX's name for what it compiles."""
    path: int
    """Identifies one call in the source. Compiles with equal paths are compared with each other."""
    facts: Facts
    library: str = ""
    """The installed package in which the `jit` or the operation is written."""
    through: str = ""
    """The package that the user's line called. Its `jit` may have compiled the user's function."""
    bucket: str = ""
    reason: Reason = None
    is_in_trace: bool = False
    tally: Tally | None = None
    has_a_ladder: bool = False
    trace_seconds: float = 0.0
    """The part of the compile's time in which JAX traced."""
    outline: Outline | None = None
    inputs: Sequence[str] = ()
    """The names of the program's inputs."""
    dimensions: Mapping[str, str] = field(default_factory=dict)
    """What each dimension of the bucket stands for, such as "axis 0 of x"."""


def of_jax(event_name: str, reason: Reason, is_in_trace: bool) -> Sighting:
    """The sighting for the `jit` call or the eager operation on the stack."""
    compiling = compiling_now(event_name)
    origin, library = _origin(compiling)
    is_eager, caller = origin.kind == "eager", compiling.caller
    return Sighting(
        origin,
        operation=operation_name(compiling.name) if is_eager else origin.name,
        path=caller.path if is_eager else compiling.path,
        facts=facts_of(compiling, is_eager),
        library=library,
        through=caller.library,
        bucket=reason.bucket if isinstance(reason, ModeBucket) else "",
        reason=reason,
        is_in_trace=is_in_trace,
        inputs=(*compiling.inputs,),
        outline=None if compiling.jaxpr is None else outline(compiling.jaxpr),
    )


def of_call(called: Compiling) -> Sighting:
    """For a call that does not compile. It names only the call's row."""
    origin, library = _origin(called)
    operation = origin.name or operation_name(called.name)
    return Sighting(origin, operation, 0, (), library, called.caller.library)


def _origin(compiling: Compiling) -> tuple[Origin, str]:
    """The row of a call, and the installed package in which its `jit` or operation is written."""
    kind: Kind = "pmap" if _see_through_pmap(compiling) else "jit"
    name, definition, caller = compiling.name, compiling.definition, compiling.caller
    # An eager operation is a call of a function that JAX itself has jitted.
    owner = owner_of(definition.file) if definition.file else USER
    if owner == BELOW:
        return Origin("eager", caller.place), caller.library
    if not definition.file and compiling.function is not None:
        name = type(compiling.function).__name__
    if owner == caller.library == "equinox":  # `filter_jit` jits a wrapper of the same name
        file = see_through_filter_jit(compiling).file
        owner, definition = owner_of(file) if file else USER, Place()
    is_own = owner in (USER, BELOW, owner_of(caller.place.file))
    return Origin(kind, caller.place, name, definition), "" if is_own else owner


def _see_through_pmap(compiling: Compiling) -> bool:
    """Put the user's function in the place of JAX's wrapper, if this is a `pmap`."""
    function = pmapped(compiling.function, compiling.definition)
    if function is not None:
        compiling.function, compiling.definition = function, definition_of(function)
        compiling.name = compiling.definition.function or type(function).__name__
        # The wrapper takes the leaves as `*flat_args`.
        compiling.arrays = {f"input {i}": x for i, x in enumerate(compiling.arrays.values(), 1)}
        compiling.inputs, compiling.trees = compiling.arrays, {}
    return function is not None


def of_bucketed(tally: Tally, bucket: str) -> Sighting:
    # A function that is decorated again while the last is alive gets a suffix, as in `step_2`.
    name = tally.given_name or tally.name
    facts = [{Topic(name, Aspect.FUNCTION): Identity(tally)}]
    # In a fallback the stack shows a line inside the function. Leave the place empty, so that the
    # ledger uses the line that called the function.
    place = Place() if bucket == IN_FALLBACK else current_place()
    return Sighting(Origin("bucketed", place, name), name, 0, facts, bucket=bucket, tally=tally)


def with_dimensions(sighting: Sighting, axes: Mapping[int, Axes], paths: Sequence[str]) -> Sighting:
    """Tie each dimension of a bucket to the first argument that has it."""
    names, dimensions = paths or sighting.inputs, dict[str, str]()
    for i, of_leaf in axes.items():
        name = names[i] if i < len(names) and sighting.origin.kind != "eager" else f"input {i + 1}"
        for axis, dimension in enumerate(of_leaf):
            if dimension:
                dimensions.setdefault(dimension, f"axis {axis} of {name}")
    for name in re.findall(r"(\w+)=", sighting.bucket):
        if not any(re.search(rf"\b{name}\b", each) for each in dimensions):
            dimensions[name] = "no argument's length"
    return replace(sighting, dimensions=dimensions)


def of_signature(tally: Tally, facts: Facts) -> Sighting:
    """More about a bucketed function's compile: the kind of call that it was for."""
    return replace(of_bucketed(tally, ""), path=id(tally), facts=facts)
