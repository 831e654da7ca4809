"""One compile, in the user's terms: whose it is, and which line led to it."""

from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple, TypeAlias

from .._errors import Fallback
from .._jax.compiling import Compiling, compiling_now, operation_name
from .._jax.mapped import pmapped
from .._jax.source import BELOW, USER, Place, current_caller, definition_of, owner_of
from .changes import Aspect, Facts, Identity, Topic, facts_of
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


def of_jax(event_name: str, reason: Reason, is_in_trace: bool) -> Sighting:
    """The sighting for the `jit` call or the eager operation on the stack."""
    compiling = compiling_now(event_name)
    kind: Kind = "pmap" if _see_through_pmap(compiling) else "jit"
    name, definition, caller = compiling.name, compiling.definition, compiling.caller
    # An eager operation is a call of a function that JAX itself has jitted.
    owner = owner_of(definition.file) if definition.file else USER
    if owner == BELOW:
        name = operation_name(name)
        origin, path, library = Origin("eager", caller.place), caller.path, caller.library
    else:
        if not definition.file and compiling.function is not None:
            name = type(compiling.function).__name__
        if owner == caller.library == "equinox":  # `filter_jit` jits a wrapper of the same name
            owner, definition = USER, Place()
        origin, path = Origin(kind, caller.place, name, definition), compiling.path
        is_own = owner in (USER, owner_of(caller.place.file))
        library = "" if is_own else owner
    facts = facts_of(compiling, is_eager=owner == BELOW)
    bucket = reason.bucket if isinstance(reason, ModeBucket) else ""
    return Sighting(origin, name, path, facts, library, caller.library, bucket, reason, is_in_trace)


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
    place = Place() if bucket == IN_FALLBACK else current_caller().place
    return Sighting(Origin("bucketed", place, name), name, 0, facts, bucket=bucket, tally=tally)


def of_signature(tally: Tally, facts: Facts) -> Sighting:
    """More about a bucketed function's compile: the kind of call that it was for."""
    return replace(of_bucketed(tally, ""), path=id(tally), facts=facts)
