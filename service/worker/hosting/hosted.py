"""A model as the worker holds it: warmed, described, and run so that it cannot compile."""

import copy
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

import shapebuckets as sb
from shapebuckets.hosting import (
    Inspector,
    ServedMode,
    StateChangedError,
    Supervisor,
    Tally,
    mode_for_a_server,
    serving,
)

from ...errors import BadRequest, UserError
from ...model import Model, Result
from ..json_faults import json_fault
from ..scheduling.batching import STEPS_AT_ONCE
from ..settings import Settings
from . import mistakes
from .calls import PendingCall, Sharing
from .covering import Coverage, Uncovered
from .failures import defined_at, one_line, raised_at
from .function import Deliver, ModelFunction
from .interface import Arguments, Input, require_within
from .narrowing import Overflow, overflows_in_call
from .probes import Probes
from .results import as_tensors, joined, nothing_of
from .state import OwnState
from .tensors import Tensors, TensorType
from .warming import Warmer

_log = logging.getLogger(__name__)


class HostedModel:
    """Calls a `Model`'s function on tensors, within the sizes that were warmed."""

    # These are known after `warm_up`.
    inputs: Mapping[str, Input]
    outputs: Mapping[str, TensorType]
    _mode: ServedMode
    max_runs = 1
    """How many calls of the function may be under way at once."""
    shares_batches = False
    """Whether the runs' bucketed calls go through a `Batcher`."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.name, self.version, self.max_sizes = model.name, model.version, model.max_sizes
        self.openai_name, self.parameters = model.openai_name or model.name, model.parameters
        self.defaults = model.defaults
        self._model = model
        self._settings = settings
        self._function = ModelFunction(model, settings.max_batch)
        self._bucketed = self._function.bucketed
        self.requests_per_run = self._function.requests_per_run
        self._sharing = Sharing()
        self._state = OwnState(self._sharing)
        self._limited_values: Collection[str] = ()
        self._falls_back = False
        self._first_pass: Supervisor | None = None
        self.functions: set[Tally] = set()
        """The bucketed functions that its example reached."""
        self._own_overflows: set[Overflow] = set()
        """Overflows that the example has too. They are intended, such as -1e300 for a mask."""

    @property
    def streams(self) -> bool:
        return self._function.streams

    def warm_up(
        self, on_function: Callable[[Inspector], None], progress: Callable[[int, int], None]
    ) -> None:
        """Run the example, and warm each bucketed function that it reaches, just before it does.

        What it does with JAX outside those functions is then warmed under the process-wide mode.
        """
        mistakes.require_whole_numbers(self.max_sizes)
        self._mode = mode_for_a_server(longest=int(max([1, *self.max_sizes.values()])))
        with serving(self._mode):
            self._warm_up(on_function, progress)
        self._mode.finish(may_compile=self._settings.allow_fallback)
        self._state.finish(self.functions)

    def _warm_up(
        self, on_function: Callable[[Inspector], None], progress: Callable[[int, int], None]
    ) -> None:
        if self.parameters and self._function.takes_lists:
            raise UserError("only plain Python that is not batched=True can take parameters")
        self._parameter_decoders = {
            name: msgspec.json.Decoder(kind) for name, kind in self.parameters.items()
        }
        example = as_tensors(self._model.example, "example")
        self._function.move_weights_to_device()
        self.inputs = self._function.describe_inputs(example)
        warmer = Warmer(self.max_sizes, self._settings.max_batch, on_function, progress)

        def run_example() -> None:
            self._function.call([self._as_example(example)], lambda _results: None)

        def warm(call: PendingCall) -> None:
            self._own_overflows.update(overflows_in_call(*call.arguments))
            self._sharing.see_first_run(call)
            self._state.note(call)
            warmer.warm(call)

        def first_pass(inputs: Tensors = example) -> None:
            self._first_pass = warmer.supervisor(warm)
            with self._first_pass.watching():
                self._function.call([self._as_example(inputs)], lambda _results: None)
            self._first_pass, self.functions = None, {*warmer.cache_bytes}

        try:
            first_pass()
        except sb.UnsupportedError as error:
            if not self._settings.allow_fallback:
                raise UserError(f"{error}. To compile per size, pass --allow-fallback") from None
            _log.warning("%s will compile for each new size: %r", self.name, str(error))
            self._falls_back = True
            warmer.allow_fallbacks()
            first_pass()
        dimensions = warmer.dimensions.union(*(filter(None, x.axes) for x in self.inputs.values()))
        coverage = self._scout(warmer.dimensions)
        if not coverage and (unused := self.max_sizes.keys() - dimensions):
            raise UserError(
                f"max_sizes has {min(unused)!r}, but the example meets only {sorted(dimensions)}"
            )
        for inputs in self._inputs_that_change_state(example) if self.functions else ():
            warmer.start_again()
            first_pass(inputs)
        if self.functions and not self._bucketed:
            warmer.watch(run_example, self._sharing.see_second_run)
        self._cover(coverage)
        if not self._function.takes_lists and (warmer.cache_bytes or self.streams):
            self._prepare_for_concurrency(warmer, run_example)
        self.outputs = self._function.describe_outputs(example, self._try(example))
        if unknown := self._model.out_dims.keys() - self.outputs.keys():
            message = "%s: out_dims has %r, but the outputs are %s"
            _log.warning(message, self.name, min(unknown), list(self.outputs))

    def _scout(self, bucketed_dimensions: Collection[str]) -> Coverage | None:
        """None unless the function uses plain JAX on shapes that vary."""
        if self._bucketed:
            return None
        probes = Probes(self._model, self.inputs, bucketed_dimensions, self.requests_per_run)
        run = functools.partial(self.run, deliver=lambda _results: None)
        coverage = Coverage(
            self._mode, probes, run, defined_at(self._model.function) or "its function"
        )
        if not coverage.scout(has_bucketed_functions=bool(self.functions)):
            return None
        self._mode.start_bucketing()
        self._limited_values = probes.values
        return coverage

    def _cover(self, coverage: Coverage | None) -> None:
        if coverage is None:
            return self._mode.settle()
        _log.info("%s uses plain JAX, so it is run at many sizes", self.name)
        try:
            try:
                coverage.sweep()
            finally:
                self._mode.settle()
            coverage.rehearse()
        except Uncovered as error:
            if not self._settings.allow_fallback:
                raise UserError(f"{error}. To compile per size, pass --allow-fallback") from None
            _log.warning("%s will compile for new sizes: %r", self.name, str(error))
        message = "%s has %d buckets of plain JAX, after %d runs"
        _log.info(message, self.name, self._mode.executables, coverage.runs)

    def _inputs_that_change_state(self, example: Tensors) -> Iterator[Tensors]:
        """Those of a few other lengths at which a bucketed function has to be warmed again.

        Plain Python may store a request's length where the function reads it. Once the function has
        been warmed with several such values, its executables take the value as an argument.
        """
        if self._bucketed:
            return
        trials = [*mistakes.other_shapes(self.inputs, self.max_sizes)]
        trials += mistakes.largest_shapes(self.inputs, self.max_sizes)
        for inputs in [*trials, example] if trials else ():
            try:
                self._try(inputs)
            except StateChangedError:
                yield inputs
            except (Exception, SystemExit):  # a model is free to reject these inputs
                continue

    def _prepare_for_concurrency(self, warmer: Warmer, run_example: Callable[[], None]) -> None:
        """Set `max_runs`, and warm the batches that so many runs can form.

        Each run is allowed its largest cache, so that none can run short half way through.
        """
        needed, limit = sum(warmer.cache_bytes.values()), self._settings.max_cache_bytes
        if needed > limit:
            raise UserError(
                f"one request's cache can take {needed} bytes, but --max-cache-bytes is {limit}; "
                "raise that, or lower the largest size"
            )
        self.max_runs = most = self._settings.max_batch
        if not (needed or self.streams) and most > 1:
            self.max_runs = most * STEPS_AT_ONCE
        if needed:
            self.max_runs = min(most, limit // needed)
            message = "%s runs up to %d requests at once, each with up to %d bytes of cache"
            _log.info(message, self.name, self.max_runs, needed)
        self.shares_batches = self.max_runs > 1 and bool(warmer.cache_bytes)
        if self.shares_batches:
            warmer.watch(run_example, lambda call: warmer.warm(self._as_map(call)))

    def _as_map(self, call: PendingCall) -> PendingCall:
        return self._sharing.as_map(call, min(self.max_runs, self._settings.max_batch))

    def explain(self, error: BaseException) -> str:
        """Why `warm_up` raised this."""
        if isinstance(error, UserError):
            return str(error)
        if mistake := mistakes.wrong_name(self._model):
            return mistake
        is_about_a_spec = isinstance(error, sb.SizeError) and not raised_at(error)
        return str(error) if is_about_a_spec else one_line(error)

    def _as_example(self, inputs: Tensors) -> Arguments:
        return self.arguments(inputs, self._model.example_parameters)

    def _try(self, inputs: Tensors) -> Tensors:
        results: list[Result] = []
        self.run([self._as_example(inputs)], results.extend)
        if not results:
            raise UserError("the example yields nothing, so the outputs are unknown")
        outputs: Tensors = (joined(results) if self.streams else results[0]).outputs
        return outputs

    def empty_result(self) -> Result:
        """The answer of a generator that yields nothing."""
        return Result({name: nothing_of(each) for name, each in self.outputs.items()})

    def parameter(self, name: str, text: bytes | msgspec.Raw) -> Any:
        try:
            return self._parameter_decoders[name].decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequest(
                f"{name} is not valid: {json_fault(error, bytes(text))}", param=name
            ) from None

    def arguments(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Arguments:
        """What a request leaves out is the example's input, or the parameter's default."""
        given = {**inputs, **parameters}
        limited = (name for name in self._limited_values if given.get(name) is not None)
        require_within({name: np.max(given[name], initial=0) for name in limited}, self.max_sizes)
        examples = {name: each.example for name, each in self.inputs.items()}
        return Arguments(examples | inputs, copy.deepcopy(dict(self.defaults)) | dict(parameters))

    def run(
        self,
        requests: Sequence[Arguments],
        deliver: Deliver,
        checkpoint: Callable[[], None] = lambda: None,
        in_batches: Callable[[PendingCall], list[Any]] | None = None,
    ) -> None:
        """`checkpoint` is called before each bucketed call, and may raise to stop the work."""
        # Not NumPy for a framework's decorator, which may write results back into its model.
        direct = self._limits(wants_numpy=type(self._bucketed) is sb.Bucketed)

        def before_call(_function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
            checkpoint()
            if not self._bucketed:  # a bucketed model's inputs were checked as they were read
                self._require_in_range(args, kwargs)

        def make(call: PendingCall) -> Any:
            if not (in_batches and self.shares_batches):
                return call.make()
            results = in_batches(self._as_map(call))
            return results[0] if call.max_batch is None else results

        has_parameters = any(each.parameters != self.defaults for each in requests)
        delegate = self._state.delegate(direct, make, has_parameters)
        supervisor = replace(direct, before_call=before_call, delegate=delegate)
        with supervisor.watching(), serving(self._mode):
            self._function.call(requests, deliver)

    def supervisor_of_own_threads(self) -> Supervisor:
        """For the calls on threads that its function starts. They join no other request's."""
        direct = self._limits(wants_numpy=False)
        return self._first_pass or replace(
            direct,
            delegate=self._state.delegate(direct, PendingCall.make, bool(self.parameters)),
            before_call=lambda _function, args, kwargs: self._require_in_range(args, kwargs),
        )

    def _limits(self, wants_numpy: bool) -> Supervisor:
        return Supervisor(
            lambda *_: None,
            self._settings.max_batch,
            forbids_compiles=not self._falls_back,
            wants_numpy=wants_numpy,
            admit=lambda sizes: require_within(sizes, self.max_sizes),
        )

    def _require_in_range(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        for overflow in overflows_in_call(args, kwargs):
            if overflow not in self._own_overflows:
                raise BadRequest(str(overflow))
