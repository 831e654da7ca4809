"""A model as the worker holds it: warmed, described, and run so that it cannot compile."""

import inspect
import itertools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import shapebuckets as sb
from shapebuckets.hosting import Axes, Inspector, Spec, Supervisor, unbucketed_compiles

from ..errors import BadRequest, UserError
from ..model import Model
from . import mistakes
from .failures import defined_at, is_stray_compile, one_line, raised_at
from .interface import Input, require_within
from .narrowing import Overflow, overflows_in_call
from .settings import Settings
from .tensors import DATATYPES, VARYING, TensorType, as_tensor

Tensors = dict[str, np.ndarray]

_log = logging.getLogger(__name__)


class HostedModel:
    """Calls a `Model`'s function on tensors, within the sizes that were warmed."""

    inputs: Mapping[str, Input]
    outputs: Mapping[str, TensorType]
    """These two are known after `warm_up`."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.name, self.version, self.max_sizes = model.name, model.version, model.max_sizes
        self._model = model
        self._settings = settings
        self._bucketed = model.function if isinstance(model.function, sb.Bucketed) else None
        self._bound = model.bound
        parameters = inspect.signature(model.function).parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.max_batch = settings.max_batch if self._bucketed or model.batched else 1
        self._falls_back = False
        self._own_overflows: set[Overflow] = set()
        """Those that the example meets are the model's intent, such as -1e300 for a mask."""

    def warm_up(
        self, on_function: Callable[[Inspector], None], progress: Callable[[int, int], None]
    ) -> None:
        """Run the example, and warm each bucketed function that it reaches, just before it does."""
        example = _as_tensors(self._model.example, "example")
        if self._bucketed:  # or NumPy weights would be copied to the device on each call
            self._bound = jax.tree.map(_on_device, self._bound)
        self.inputs = self._describe_inputs(example)
        dimensions = {name for each in self.inputs.values() for name in each.axes if name}
        warmed: set[Hashable] = set()
        compiles_before = unbucketed_compiles.total()

        def warm(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
            inspector = _inspector(function)
            self._own_overflows.update(overflows_in_call(args, kwargs))
            sizes = next(inspector.sizes(args, kwargs), None)
            if sizes is None or (kind := inspector.kind(args, kwargs)) in warmed:
                return
            warmed.add(kind)
            mistakes.require_max_sizes(inspector.tally.name, sizes, self.max_sizes)
            dimensions.update(sizes)
            on_function(inspector)
            limits = {name: size for name, size in self.max_sizes.items() if name in sizes}
            options = {"max_sizes": limits, "max_batch": self.max_batch, "progress": progress}
            function.warmup(*args, **kwargs, **options)

        try:
            with Supervisor(warm, self.max_batch, forbids_fallbacks=True).watching():
                self._call([example])
        except sb.UnsupportedError as error:
            if not self._settings.allow_fallback:
                raise UserError(f"{error}. To compile per size, pass --allow-fallback") from None
            _log.warning("%s will compile for each new size: %r", self.name, str(error))
            self._falls_back = True
            warmed.clear()
            with Supervisor(warm, self.max_batch).watching():
                self._call([example])
        if unused := self.max_sizes.keys() - dimensions:
            raise UserError(
                f"max_sizes has {min(unused)!r}, but the example meets only {sorted(dimensions)}"
            )
        self.outputs = self._describe_outputs(example, *self.run([example]))
        if unknown := self._model.out_dims.keys() - self.outputs.keys():
            message = "%s: out_dims has %r, but the outputs are %s"
            _log.warning(message, self.name, min(unknown), list(self.outputs))
        if not (self._bucketed or self._settings.allow_fallback):
            self._warn_of_stray_compiles(unbucketed_compiles.total() > compiles_before)

    def explain(self, error: BaseException) -> str:
        """Why `warm_up` raised this."""
        if isinstance(error, UserError):
            return str(error)
        if mistake := mistakes.wrong_name(self._model):
            return mistake
        is_about_a_spec = isinstance(error, sb.SizeError) and not raised_at(error)
        return str(error) if is_about_a_spec else one_line(error)

    def _warn_of_stray_compiles(self, has_compiled: bool) -> None:
        """Plain Python may use JAX on fixed shapes, so only trying another length can tell."""
        trials = [*mistakes.other_shapes(self.inputs, self.max_sizes)]
        if has_compiled:  # a string may be a name or a path, so it is not changed without cause
            trials += mistakes.longer_texts(self.inputs)
        for inputs in trials:
            try:
                self.run([inputs])
            except (Exception, SystemExit) as error:  # a model is free to reject these inputs
                if is_stray_compile(error):
                    _log.warning(
                        "%s compiles outside its bucketed functions at %s, so a request of another "
                        "length will get 400. Use sb.bucketed or NumPy there, fix the lengths with "
                        "dims, or pass --allow-fallback",
                        self.name,
                        raised_at(error) or defined_at(self._model.function) or "its function",
                    )
                    return

    def run(
        self, requests: Sequence[Tensors], checkpoint: Callable[[], None] = lambda: None
    ) -> list[Tensors]:
        """`checkpoint` is called before each bucketed call, and may raise to stop the work."""

        def before_call(_function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
            checkpoint()
            if not self._bucketed:  # or the request's inputs were checked as they were read
                self._require_in_range(args, kwargs)

        supervisor = Supervisor(
            before_call,
            self.max_batch,
            forbids_compiles=not self._falls_back,
            admit=lambda sizes: require_within(sizes, self.max_sizes),
        )
        # Plain Python could compile behind our back, with `jnp` on an array of a new size.
        with supervisor.watching(), jax.no_tracing(not self._settings.allow_fallback):
            return self._call(requests)

    def _require_in_range(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        for overflow in overflows_in_call(args, kwargs):
            if overflow not in self._own_overflows:
                raise BadRequest(str(overflow))

    def _call(self, requests: Sequence[Tensors]) -> list[Tensors]:
        # Copies, since a request may be run again and a function may write to its arguments.
        columns = {name: [each[name].copy() for each in requests] for name in requests[0]}
        if self._bucketed:
            marked = {name: sb.each(column) for name, column in columns.items()}
            args, kwargs = self._arguments(marked)
            results = self._bucketed.map(*args, **kwargs, max_batch=self.max_batch)
        elif self._model.batched:
            args, kwargs = self._arguments(columns)
            results = list(self._model.function(*args, **kwargs))
        else:
            args, kwargs = self._arguments({name: value for name, (value,) in columns.items()})
            results = [self._model.function(*args, **kwargs)]
        if len(results) != len(requests):
            raise ValueError(f"it returned {len(results)} results for {len(requests)} requests")
        return [_as_tensors(_named(result), "result") for result in results]

    def _arguments(self, inputs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By position where they can be, which `jax.grad` and `jax.vmap` need."""
        given = {**self._bound, **inputs}
        leading = itertools.takewhile(given.__contains__, self._positional)
        return tuple([given.pop(name) for name in leading]), given

    def _describe_inputs(self, example: Tensors) -> dict[str, Input]:
        declared = _declared_axes(self._model.dims, example)
        if self._bucketed:
            varying = _inspector(self._bucketed).input_axes(*self._arguments(example))
            declared = {name: varying.get(name, (None,) * x.ndim) for name, x in example.items()}
        return {
            name: Input(
                name,
                array,
                declared[name],
                is_optional=name in self._model.optional,
                goes_to_jax=self._bucketed is not None,
            )
            for name, array in example.items()
        }

    def _describe_outputs(self, example: Tensors, result: Tensors) -> dict[str, TensorType]:
        varies: Mapping[str, Sequence[object]] = _declared_axes(self._model.out_dims, result)
        if self._bucketed:
            trees = Inspector(self._bucketed).output_shapes(*self._arguments(example))
            every = [*map(_named, trees)]
            varies = {
                name: [
                    any(each[name].shape[axis : axis + 1] != (length,) for each in every)
                    for axis, length in enumerate(array.shape)
                ]
                for name, array in result.items()
            }
        types = {}
        for name, array in result.items():
            shape = (VARYING if v else n for v, n in zip(varies[name], array.shape, strict=True))
            types[name] = TensorType(name, DATATYPES[array.dtype], tuple(shape))
        return types


def _inspector(function: Any) -> Inspector:
    inspector = Inspector(function)
    if inspector.infers_its_spec:
        raise UserError(
            f"{inspector.tally.name} infers its spec, so a request could change it; "
            "give it dims, or {} if nothing varies"
        )
    return inspector


def _as_tensors(values: Mapping[str, Any], owner: str) -> Tensors:
    tensors = {}
    for name, value in values.items():
        try:
            tensors[name] = as_tensor(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"the {owner}'s {name!r} is not a tensor: {error}") from None
    return tensors


def _declared_axes(specs: Mapping[str, str], arrays: Tensors) -> dict[str, Axes]:
    """Without a spec, each axis is a dimension of its own."""
    return {
        name: Spec.parse(specs[name], repr(name)).axes(array.shape, name)
        if name in specs
        else tuple(f"{name}[{axis}]" for axis in range(array.ndim))
        for name, array in arrays.items()
    }


def _named(result: Any) -> dict[str, Any]:
    if not _is_container(result):
        return {"output": result}
    prefix = "" if isinstance(result, Mapping) else "output_"
    return {prefix + name: value for name, value in _flattened(result)}


def _flattened(container: Any) -> Iterator[tuple[str, Any]]:
    for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
        if _is_container(value):
            yield from ((f"{key}.{name}", leaf) for name, leaf in _flattened(value))
        else:
            yield str(key), value


def _is_container(value: Any) -> bool:
    """A list of strings or of Python numbers is one tensor."""
    has_arrays = isinstance(value, list) and any(hasattr(item, "shape") for item in value)
    return has_arrays or isinstance(value, Mapping | tuple)


def _on_device(leaf: Any) -> Any:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
