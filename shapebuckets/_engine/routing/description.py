"""What makes one signature differ from another, in the user's terms."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, cast

import jax
from jax.experimental.layout import Layout as DeviceLayout

from ... import _jax
from ..._observe.changes import Facts, facts_of_signature
from ..._sizes.spec import Axes
from ..arguments import leaves as leaf_facts
from ..arguments.call import Call, Static
from ..arguments.layout import Layout

Description = Mapping[str, Hashable]

_SETTINGS = "JAX's settings"


class _Leaf(NamedTuple):
    shape: tuple[str | int, ...]
    dtype: Any
    weak_type: bool
    is_ref: bool
    placement: jax.sharding.Sharding | None
    typed_sharding: Any
    tree: Any
    """The argument's tree structure, if the leaf is a whole argument."""


def describe(call: Call, layout: Layout, axes: Mapping[int, Axes]) -> Description:
    """What each argument adds to a call's signature, by the name that a message would give it."""
    description: dict[str, Hashable] = {_SETTINGS: _jax.jit_key()}
    description |= zip([*call.form.roles.static, "the instance"], call.static, strict=False)
    description |= zip(call.form.roles.dynamic, call.tree.children(), strict=True)
    for i, (path, leaf) in enumerate(zip(layout.paths, call.leaves, strict=True)):
        aval = leaf_facts.aval(leaf, path)
        shape = leaf_facts.named_shape(aval.shape, axes.get(i))
        kind = shape, aval.dtype, aval.weak_type, isinstance(aval, jax.ref.AbstractRef)
        place = leaf_facts.placement(leaf), leaf_facts.typed_sharding(leaf)
        description[path] = _Leaf(*kind, *place, description.get(path))
    for i, own in leaf_facts.own_layouts(call.leaves, axes).items():
        description[f"the layout of {layout.paths[i]}"] = own
    return description


def facts(description: Description) -> Facts:
    """A description, in the form that `_observe/changes.py` compares."""

    def of_type(kind: type) -> dict[str, Any]:
        return {name: each for name, each in description.items() if isinstance(each, kind)}

    arrays, settings = of_type(_Leaf), cast(tuple[Any, ...], description[_SETTINGS])
    return facts_of_signature(
        arrays,
        {name: each.value for name, each in of_type(Static).items()},
        of_type(jax.tree_util.PyTreeDef),
        {name: each.placement for name, each in arrays.items()} | of_type(DeviceLayout),
        _jax.named_settings(settings),
    )
