"""What makes one signature differ from another, in the user's terms."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from ... import _jax
from ..._sizes.spec import Axes
from ..arguments import leaves as leaf_facts
from ..arguments.call import Call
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
    """That of the argument, if the leaf is a whole one."""

    def __str__(self) -> str:
        kind = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        kind = "weakly typed " * self.weak_type + "a Ref of " * self.is_ref + kind
        if self.placement is None:
            return f"{kind}, on no particular device"
        devices = self.placement.device_set
        return f"{kind}, committed to {self.placement if len(devices) > 1 else min(devices)}"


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


def differences(new: Description, old: Description) -> Iterator[str]:
    for name in new | old:  # type: ignore[operator]
        now, before = (each.get(name, "missing") for each in (new, old))
        if name == _SETTINGS:
            new_settings, old_settings = map(_jax.named_settings, (now, before))  # type: ignore[arg-type]
            for setting, value in new_settings.items():
                if value != old_settings.get(setting):
                    yield f"JAX's {setting} is {value}, not {old_settings.get(setting)}"
        elif now != before:
            yield f"{name} is {now}, where it was {before}"
