"""`Model`: a function, and what the worker must know to serve it."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Model:
    """A function to serve. Its inputs and `bound` are matched to its parameters by name.

    A dict result names its outputs, with dots between nested keys. A lone array is `output`, and a
    tuple is `output_0`, `output_1`... A plain function may be a generator of such results, which
    can be streamed.

    Args:
        name: Its name in URLs and metrics.
        function: A bucketed function with a spec, or plain Python. The bucketed functions that
            the example reaches are warmed, and any `jit` or eager JAX around them is warmed under
            the process-wide mode. Plain Python that calls bucketed functions, or that yields, runs
            for several requests at once, on a thread each, and their bucketed calls share batches.
        example: One request's inputs by name, which fix their dtypes and ranks. An array of `str`
            or of `bytes` is a BYTES tensor, and arrives as an object array of the same.
        bound: Fixed arguments, such as weights. Sharded ones keep their sharding.
        max_sizes: The largest size of each dimension: what is warmed, and a limit on requests.
            For plain JAX, a name may also be that of an integer input or parameter. Any other name
            stands for the lengths that a request does not show, such as a text's tokens.
        version: Tells apart models of one name. A request that names none gets the highest.
        optional: Inputs that a request may leave out. They then take the example's value.
        dims: For a plain function, the spec of each input. Without one, any axis may vary.
        out_dims: For a plain function, the spec of each output, for the metadata.
        batched: Whether one call of a plain function serves several requests. It then gets a list
            for each input, and returns a list of results.
        parameters: The msgspec type of each of a request's `parameters` that a plain function takes
            by keyword, as in `{"steps": int}`.
        defaults: Values for `parameters` that a request leaves out. Unlike the defaults in the
            function's signature, they also replace OpenAI's.
        example_parameters: The `parameters` of the example, where it needs some to reach every
            bucketed function.
        openai_name: Its name on OpenAI's routes, which may be any text. By default, `name`.
    """

    name: str
    function: Callable[..., Any]
    example: Mapping[str, Any] = field(repr=False)
    bound: Mapping[str, Any] = field(default_factory=dict, repr=False)
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    _: KW_ONLY
    version: str = "1"
    optional: Collection[str] = ()
    dims: Mapping[str, str] = field(default_factory=dict)
    out_dims: Mapping[str, str] = field(default_factory=dict)
    batched: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    example_parameters: Mapping[str, Any] = field(default_factory=dict)
    openai_name: str | None = None

    def __post_init__(self) -> None:
        for what, text in (("name", self.name), ("version", self.version)):
            if not (isinstance(text, str) and re.fullmatch(r"\w[\w.-]*", text, re.ASCII)):
                raise ValueError(
                    f"a model's {what} goes in URLs, so it must be a string of letters, digits, "
                    f'"_", "." and "-", not {text!r}'
                )
        if not callable(self.function):
            raise TypeError(f"{self.name}: function must be callable, not {self.function!r}")
        if not (isinstance(self.example, Mapping) and self.example):
            raise TypeError(f'{self.name}: example must name its inputs, as in {{"x": array}}')
        if both := self.example.keys() & self.bound.keys():
            raise ValueError(f"{self.name}: {min(both)!r} is in example and in bound; keep one")
        if unknown := {*self.optional, *self.dims} - self.example.keys():
            raise ValueError(
                f"{self.name}: optional or dims names {min(unknown)!r}, "
                f"but the inputs are {list(self.example)}"
            )
        if taken := self.parameters.keys() & {*self.bound, *self.example}:
            raise ValueError(f"{self.name}: {min(taken)!r} is in parameters, and is given already")
        if unknown := {*self.defaults, *self.example_parameters} - self.parameters.keys():
            raise ValueError(
                f"{self.name}: defaults or example_parameters names {min(unknown)!r}, "
                f"but the parameters are {list(self.parameters)}"
            )


@dataclass(frozen=True)
class Result:
    """What a function returns or yields when it has facts for the response's `parameters`."""

    outputs: Any
    parameters: Mapping[str, str | int | float | bool] = field(default_factory=dict)
