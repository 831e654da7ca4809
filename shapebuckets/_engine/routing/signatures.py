"""Finds the `Signature` of a call."""

import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax

from ..._errors import CompileForbiddenError, StateChangedError
from ..._jax import jit_key
from ..._jax.source import standing_for
from ..._masking.table import prepare
from ..._observe.changes import differences
from ..._observe.diagnosis import in_words
from ..._observe.tally import label
from ..._program.idioms import CHANGED_STATE
from ..._program.trace import ArrayType, FlatFunction, Refusal, Subject
from ..._sizes.expr import Var
from ..._sizes.spec import Axes
from ..._tables import remember
from ..arguments import leaves as leaf_facts
from ..arguments.call import Call
from ..arguments.layout import Layout, layout_of, read_sizes
from .definition import Definition
from .description import Description, describe, facts
from .route import Key
from .signature import Signature

_MOST_LAYOUTS = 256
_MOST_DIFFERENCES_NAMED = 3


class Executables(Protocol):
    """Where the executables are."""

    @property
    def _room(self) -> int: ...
    def _keys(self) -> list[Key]: ...
    def _get(self, key: Key) -> object: ...
    def _forget(self, signature: int) -> None: ...


class Signatures:
    """The signatures of one function. Dropping a signature drops its executables."""

    def __init__(self, definition: Definition, store: Executables) -> None:
        self._definition = definition
        self._store = store
        self._lock = threading.Lock()
        self._all: dict[Hashable, Signature] = {}
        self._layouts: dict[Hashable, Layout] = {}
        self._by_fingerprint: dict[Hashable, Signature] = {}

    def __iter__(self) -> Iterator[Signature]:
        return iter(self._all.copy().values())

    def identify(self, call: Call) -> tuple[Signature, dict[str, int]]:
        """A call's signature and sizes."""
        roles, dims, most = call.form.roles, self._definition.dims, 2 * self._store._room
        structure = roles, call.tree
        if (layout := self._layouts.get(structure)) is None:
            layout = layout_of(roles, call.tree, dims.specs(roles))
            remember(self._layouts, structure, layout, _MOST_LAYOUTS)
        axes = dims.axes(structure, layout, call.leaves)
        # The caller keeps a `Ref`, so it cannot be padded.
        axes = {i: names for i, names in axes.items() if type(call.leaves[i]) is not jax.Ref}
        sizes = read_sizes(layout, axes, call, self._definition.ladders)
        # Fingerprints are quick to take, so they are tried first. They tell a NumPy array from a
        # JAX array, which a signature does not, so the description has the last word.
        fingerprints = leaf_facts.fingerprints_without_sizes(call.leaves, axes)
        key = (structure, call.static, jit_key(), *fingerprints)
        if signature := self._by_fingerprint.get(key):
            return signature, sizes
        description = describe(call, layout, axes)
        identity = roles, *description.items()
        with self._lock:
            if identity not in self._all:
                if len(self._all) >= most:
                    self._keep_only({key.signature for key in self._store._keys()})
                self._all[identity] = self._new(call, layout, axes, description)
            signature = self._all[identity]
        remember(self._by_fingerprint, key, signature, most)
        return signature, sizes

    def clear(self) -> None:
        with self._lock:
            dropped = [*self]
            self._keep_only(())
        for signature in dropped:
            self._store._forget(signature.serial)

    def check_may_compile(
        self, signature: Signature, sizes: Mapping[str, int], refusals: Sequence[Refusal] = ()
    ) -> None:
        """If compiles are forbidden, raise, and say how the call differs from the warm ones."""
        if self._definition.policy.on_miss != "raise":
            return
        start = f"{self._definition.tally.name} has no executable for the sizes {dict(sizes)}, and "
        start += 'on_miss is "raise"'
        for refusal in refusals:
            if refusal.fallback.reason == CHANGED_STATE:
                raise StateChangedError(f"{start}: {refusal.fallback}")
        keys = self._store._keys()
        warm = [each for each in self if any(key.signature == each.serial for key in keys)]
        if signature in warm:
            buckets = (key.bucket.rungs for key in keys if key.signature == signature.serial)
            largest = max(buckets, key=lambda rungs: [rung for _, rung in rungs])
            cause = f"its largest warm bucket is {label(largest)}; call .warmup() with max_sizes "
            cause += "that hold this call"
        elif warm:
            now = facts(signature.description)
            others = (in_words(differences(facts(each.description), now)) for each in warm)
            fewest = min(others, key=len)[:_MOST_DIFFERENCES_NAMED] or [
                "an argument is of another kind, or other axes vary"
            ]
            cause = f"unlike in the warm calls, {'; '.join(fewest)}; call .warmup() with this kind "
            cause += "of call too"
        else:
            cause = "nothing is warm; call .warmup() first"
        if self._definition.is_derived:
            cause += ", and give it the transformation, as in `under=jax.grad`"
        raise CompileForbiddenError(f"{start}: {cause}")

    def _keep_only(self, serials: Collection[int]) -> None:
        self._all = {key: each for key, each in self._all.items() if each.serial in serials}
        self._by_fingerprint.clear()

    def _new(
        self, call: Call, layout: Layout, axes: Mapping[int, Axes], description: Description
    ) -> Signature:
        avals = map(leaf_facts.aval, call.leaves, layout.paths)
        inputs = [*map(_with_names, avals, map(axes.get, range(len(call.leaves))), call.leaves)]
        placements = [*map(_placement, call.leaves, call.wanted_shardings(), layout.paths)]
        function = self._definition.flat_function(call)
        if any(map(leaf_facts.is_host_memory, placements)):
            function = _with_host_leaves(function, placements)
        names = self._definition.parameters.donated
        donated = [i for i, name in enumerate(layout.arguments) if name in names]
        donated = [i for i in donated if not inputs[i].is_ref]
        subject = Subject(function, inputs, layout.arguments, prepare)
        layouts = leaf_facts.own_layouts(call.leaves, axes)
        shardings = self._definition.parameters.shardings
        signature = Signature(
            subject,
            placements,
            donated,
            layout.paths,
            description,
            layouts,
            self._definition.compiler_options,
            None if shardings.given_out is None else shardings.of_outputs,
        )
        weakref.finalize(signature, self._store._forget, signature.serial).atexit = False
        return signature


def _with_names(aval: Any, axes: Axes | None, leaf: Any) -> ArrayType:
    shape = tuple(
        Var(n) if isinstance(n, str) else n for n in leaf_facts.named_shape(aval.shape, axes)
    )
    is_ref = isinstance(aval, jax.ref.AbstractRef)
    return ArrayType(shape, aval.dtype, aval.weak_type, is_ref, leaf_facts.typed_sharding(leaf))


def _placement(leaf: Any, wanted: Any, path: str) -> Any:
    own = leaf_facts.placement(leaf)
    if own and wanted and not own.is_equivalent_to(wanted, leaf.ndim):
        raise ValueError(
            f"in_shardings gives {path} the sharding {wanted}, which does not match its own, "
            f"{own}; move it there with `jax.device_put`, or give None for it"
        )
    return own or wanted


def _with_host_leaves(function: FlatFunction, placements: Sequence[Any]) -> FlatFunction:
    """A leaf's memory space is part of its type, and decides the spaces of the results."""

    def call(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
        pairs = zip(leaves, map(leaf_facts.is_host_memory, placements), strict=True)
        host = jax.memory.Space.Host
        return function([jax.device_put(x, host) if on_host else x for x, on_host in pairs], sizes)

    return standing_for(function, call)
