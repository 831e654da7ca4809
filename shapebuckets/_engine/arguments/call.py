"""Takes a call apart into arrays, static values and sizes.

The work is done once for each `Form`: a number of positional arguments and a list of keywords.
"""

import inspect
import operator
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax

from ..._errors import SizeError
from ..._jax import flatten
from ..._jax.forwarding import identity
from ..._jax.source import standing_for
from ..._program.symbolic.symbols import is_symbol
from ..._program.trace import FlatFunction
from ..._tables import remember
from .shardings import Shardings

Names: TypeAlias = str | Iterable[str] | None
Numbers: TypeAlias = int | Iterable[int] | None
SizeNames: TypeAlias = str | Sequence[str] | Mapping[str, Callable[..., Any] | None] | None

_MOST_FORMS = 256
_Kind = inspect.Parameter
_POSITIONAL = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)


class Parameters:
    """A function's parameters, and the role of each."""

    def __init__(
        self,
        function: Callable[..., Any],
        sizes: SizeNames,
        static: tuple[Names, Numbers],
        donated: tuple[Names, Numbers],
        shardings: Shardings | None = None,
    ) -> None:
        self.shardings = shardings or Shardings()
        self.declared: Mapping[str, _Kind] = inspect.signature(function).parameters
        kinds = {parameter.kind: name for name, parameter in self.declared.items()}
        self._star_args = kinds.get(_Kind.VAR_POSITIONAL)
        self._star_kwargs = kinds.get(_Kind.VAR_KEYWORD)
        self._positional = [name for name, p in self.declared.items() if p.kind in _POSITIONAL]
        self.is_method = self._positional[:1] in (["self"], ["cls"])

        numbers = listed(static[1])
        self.static_from_end = [number for number in numbers if number < 0]
        """The negative `static_argnums`, which `jit` counts from each call's last argument."""
        self.static = self._select("static", static[0], (n for n in numbers if n >= 0))
        self.donated = self._select("donate", *donated)
        self.sizes = dict(sizes) if isinstance(sizes, Mapping) else dict.fromkeys(listed(sizes))
        self.require(self.sizes, "size_argnames")
        self.size_inputs = {
            name: [*inspect.signature(compute).parameters]
            for name, compute in self.sizes.items()
            if compute is not None
        }
        for name, inputs in self.size_inputs.items():
            self.require(inputs, f"the function that computes {name!r}")
        if both := self.static & {*self.donated, *self.sizes}:
            raise ValueError(f"{min(both)!r} is static, so it cannot be donated or a size as well")
        self.forms: dict[Hashable, Form] = {}
        """The key is the number of positional arguments, with the keywords if there are any."""

    @classmethod
    def of_leaves(cls, paths: Sequence[str], sizes: Sequence[str]) -> "Parameters":
        """For a function of `*leaves, **sizes`, whose messages call each leaf by its path."""
        parameters = cls(lambda *_leaves, **_sizes: None, sizes, (None, None), (None, None))
        parameters._positional = list(paths)
        required = _Kind("leaf", _Kind.POSITIONAL_OR_KEYWORD)
        parameters.declared = dict.fromkeys([*paths, *sizes], required)
        return parameters

    def form(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Form":
        key = (len(args), *kwargs) if kwargs else len(args)
        if (form := self.forms.get(key)) is None:
            remember(self.forms, key, form := Form(self, len(args), list(kwargs)), _MOST_FORMS)
        return form

    def take_apart(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        return self.form(args, kwargs).take_apart(args, kwargs)

    def mark_as_method(self) -> None:
        self.is_method = True

    def require(self, names: Iterable[str], option: str) -> None:
        for name in names:
            if name not in self.declared and not self._star_kwargs:
                raise ValueError(
                    f"{option} names {name!r}, but the function's parameters are "
                    f"{list(self.declared)}; use one of those"
                )

    def at(self, position: int) -> str:
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"{self._star_args}[{extra}]"

    def group(self, name: str) -> str:
        """The parameter that an argument belongs to: itself, `*args` or `**kwargs`."""
        if name in self.declared:
            return name
        return (self._star_args if name.endswith("]") else self._star_kwargs) or name

    def _select(self, option: str, names: Names, numbers: Numbers) -> frozenset[str]:
        self.require(names := listed(names), f"{option}_argnames")
        count = len(self._positional)
        for number in (numbers := listed(numbers)):
            if not (number >= 0 if self._star_args else -count <= number < count):
                raise ValueError(
                    f"{option}_argnums has {number}, but the function's positional parameters "
                    f"are {self._positional}; count from 0, or use {option}_argnames"
                )
        return frozenset([*names, *map(self.at, numbers)])


def listed(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, str | int) else list(given)


class Static:
    """A static value as a key. Unlike Python, it tells 1, 1.0 and True apart, in tuples too."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any, by_identity: bool = False) -> None:
        self.value = value
        self._key = id(value) if by_identity else _typed(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return reprlib.repr(self.value)


def _typed(value: Any) -> object:
    if isinstance(value, tuple):
        return type(value), tuple(map(_typed, value))
    return type(value), value.hex() if type(value) is float else value  # -0.0 and NaN


@dataclass(frozen=True)
class Roles:
    """The names of a call's arguments by role, in an order that ignores how they were passed."""

    dynamic: tuple[str, ...]
    static: tuple[str, ...]
    sizes: tuple[str, ...]


class Form:
    """One way of calling a function."""

    def __init__(self, parameters: Parameters, count: int, keywords: Sequence[str]) -> None:
        self._parameters = parameters
        self._count = count
        self.shardings = parameters.shardings
        if keywords and self.shardings.given_in is not None:
            raise ValueError(
                f"as under jit, a function with in_shardings takes no keywords; pass "
                f"{keywords[0]!r} by position"
            )
        self.names = names = [*map(parameters.at, range(count)), *keywords]
        if len(set(names)) < len(names):
            raise TypeError(f"got multiple values for argument {max(names, key=names.count)!r}")
        rank = {name: i for i, name in enumerate(parameters.declared)}
        in_call_order = [*names[:count], *sorted(keywords)]
        ordered = sorted(in_call_order, key=lambda n: rank.get(parameters.group(n), len(rank)))
        from_end = [names[count + i] for i in parameters.static_from_end if count + i >= 0]
        static = [name for name in ordered if name in parameters.static or name in from_end]
        dynamic = [name for name in ordered if name not in (*static, *parameters.sizes)]
        self.has_receiver = parameters.is_method and parameters.at(0) in dynamic
        self.roles = Roles(tuple(dynamic), tuple(static), tuple(parameters.sizes))
        self._dynamic = [*map(names.index, dynamic)]
        self._static = [*map(names.index, static)]
        self.is_plain = not (keywords or static or parameters.sizes or self.has_receiver)
        """Whether all arguments are positional and dynamic, so that `split` can be skipped."""

    def split(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[Static, ...], tuple[int, ...]]:
        """The dynamic arguments, the static ones and the sizes."""
        values = (*args, *kwargs.values())
        dynamic = tuple([values[i] for i in self._dynamic])
        static = tuple([Static(values[i]) for i in self._static])
        if self.has_receiver and _is_opaque(dynamic[0]):
            dynamic, static = (None, *dynamic[1:]), (*static, Static(dynamic[0], by_identity=True))
        if not self.roles.sizes:
            return dynamic, static, ()
        given = dict(zip(self.names, values, strict=True))
        return dynamic, static, tuple([self._size(name, given) for name in self.roles.sizes])

    def take_apart(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        dynamic, static, sizes = self.split(args, kwargs)
        leaves, tree = flatten(dynamic)
        return Call(self, tree, leaves, static, sizes)

    def join(
        self, dynamic: Sequence[Any], static: Sequence[Static], sizes: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of `split`: arguments to call the function with."""
        values = dict(zip(self.roles.dynamic, dynamic, strict=True))
        names = (*self.roles.static, *self.roles.dynamic[:1])  # last comes an opaque `self`
        values |= {name: each.value for name, each in zip(names, static, strict=False)}
        values |= {name: sizes[name] for name in self.roles.sizes}
        args = [values.pop(name) for name in self.names[: self._count]]
        return args, {name: values[name] for name in sorted(values)}  # as under `jit`

    def dynamic_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The dynamic arguments by name. A `self` that is not a pytree is static, and left out."""
        values = (*args, *kwargs.values())
        found = {self.names[i]: values[i] for i in self._dynamic}
        if self.has_receiver and _is_opaque(values[self._dynamic[0]]):
            del found[self.roles.dynamic[0]]
        return found

    def replaced(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], new: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with other values for some arguments."""
        return tuple(map(new.get, self.names, args)), {k: new.get(k, v) for k, v in kwargs.items()}

    def require_hashable(self, static: Sequence[Static]) -> None:
        for name, each in zip(self.roles.static, static, strict=False):
            try:
                hash(each)
            except TypeError:
                raise ValueError(
                    f"the static argument {name!r} is a {type(each.value).__name__}, which is not "
                    "hashable; pass a tuple or a frozen dataclass, or do not make it static"
                ) from None

    def _value(self, name: str, given: Mapping[str, Any]) -> Any:
        if name in given:
            return given[name]
        declared = self._parameters.declared.get(name)
        if declared is None or declared.default is _Kind.empty:
            raise TypeError(f"missing a required argument: {name!r}")
        return declared.default

    def _size(self, name: str, given: Mapping[str, Any]) -> int:
        compute = self._parameters.sizes[name]
        if compute is None or given.get(name) is not None:
            size = self._value(name, given)
        else:
            inputs = {each: self._value(each, given) for each in self._parameters.size_inputs[name]}
            leaves = jax.tree.leaves(inputs)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                raise SizeError(
                    f"the size {name!r} is computed from {list(inputs)}, which are traced here; "
                    f"under jit, vmap or grad, pass {name} as an int"
                )
            size = compute(**jax.device_get(inputs))  # on a JAX array, `n.max()` would compile
        if is_symbol(size):  # this call is inside another bucketed function
            return size  # type: ignore[no-any-return]
        try:
            size = operator.index(size)
        except TypeError:
            raise TypeError(f"the size {name!r} is {size!r}; pass a concrete int") from None
        if size < 0:
            raise SizeError(f"the size {name!r} is {size}; pass 0 or more")
        return size


class Call(NamedTuple):
    """A call, taken apart."""

    form: Form
    tree: Any
    leaves: Any
    static: tuple[Static, ...]
    given_sizes: tuple[int, ...]

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that were passed as ints, or computed by a function in `size_argnames`."""
        return dict(zip(self.form.roles.sizes, self.given_sizes, strict=True))

    def wanted_shardings(self) -> list[Any]:
        """The sharding that `in_shardings` gives each leaf. A static `self` has no entry in it."""
        is_static = len(self.static) > len(self.form.roles.static)
        return self.form.shardings.of_leaves(self.tree, skipped=is_static)

    def flat_function(
        self, function: Callable[..., Any], on_lost_update: Callable[[str, Any], None] | None = None
    ) -> FlatFunction:
        """`function` as this call calls it, but with any leaves and sizes.

        `function` gets copies of its arguments, so the caller never sees what it stores in them. If
        it stores a new leaf in an argument and does not return that leaf, `on_lost_update` is
        called with the argument's name and value.
        """
        form, tree, static = self.form, self.tree, self.static
        wanted = self.wanted_shardings()

        def flat(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
            dynamic = tree.unflatten(form.shardings.on_entry(leaves, wanted))
            args, kwargs = form.join(dynamic, static, sizes)
            if on_lost_update is None:
                return form.shardings.on_exit(function(*args, **kwargs))
            before = [*map(_leaves, dynamic)]  # held, so that no `id` is used again
            result = function(*args, **kwargs)
            returned = {*map(identity, _leaves(result))}
            for name, value, old in zip(form.roles.dynamic, dynamic, before, strict=True):
                if {*map(identity, _leaves(value))} - {*map(identity, old)} - returned:
                    on_lost_update(name, value)
            return form.shardings.on_exit(result)

        return standing_for(function, flat)


def _leaves(tree: Any) -> list[Any]:
    try:
        return flatten(tree)[0]
    except ValueError:  # a dict whose keys cannot be sorted any more
        return []


def _is_opaque(receiver: Any) -> bool:
    is_array = hasattr(receiver, "shape") and hasattr(receiver, "__array__")
    is_number = type(receiver) in (bool, int, float, complex)
    return jax.tree_util.all_leaves([receiver]) and not (is_array or is_number)
