"""Inference requests and responses: the Open Inference Protocol, with Triton's binary tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from ..errors import BadRequest, quoted
from . import tensors
from .hosted import HostedModel
from .interface import require_within
from .settings import Settings

HEADER_LENGTH = "Inference-Header-Content-Length"

_Length = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
# The closing quote is optional so that a string that never ends is scanned once.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class _Parameters(msgspec.Struct):
    binary_data_size: _Length | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    shared_memory_region: str | None = None
    classification: int | None = None

    def __post_init__(self) -> None:
        if self.shared_memory_region or self.classification:
            raise ValueError("the shared memory and classification extensions are not supported")


class _Input(msgspec.Struct):
    name: str
    shape: list[_Length]
    datatype: str
    parameters: _Parameters | None = None
    data: msgspec.Raw = msgspec.Raw()


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


_NO_PARAMETERS = _Parameters()
_decoder = msgspec.json.Decoder(_Request)


@dataclass(frozen=True)
class Inference:
    id: str | None
    inputs: dict[str, np.ndarray]
    outputs: dict[str, bool]
    """The names that are wanted, each with whether it goes as binary data."""


def decode(
    body: bytes, header_length: str | None, model: HostedModel, settings: Settings
) -> Inference:
    end = _json_length(header_length, len(body))
    request = _parse(body[:end], settings.max_nesting)
    _check_inputs(request.inputs, model, settings.max_elements)
    outputs = _wanted_outputs(request, model)

    inputs = {name: each.example for name, each in model.inputs.items()}
    for given in request.inputs:
        size = (given.parameters or _NO_PARAMETERS).binary_data_size
        try:
            if (size is None) == (not given.data):
                raise BadRequest('it needs either "data" or a binary_data_size, and not both')
            if size is None:
                array = tensors.from_json(given.data, given.datatype, given.shape)
            elif (end := end + size) > len(body):
                raise BadRequest(
                    f"its binary_data_size runs past the body; check the {HEADER_LENGTH} header"
                )
            else:
                data = memoryview(body)[end - size : end]
                array = tensors.from_binary(data, given.datatype, given.shape)
            inputs[given.name] = model.inputs[given.name].converted(array)
        except BadRequest as error:
            raise BadRequest(f"input {given.name!r}: {error}") from None
    if end < len(body):
        raise BadRequest(f"the body has {len(body) - end} bytes that belong to no input")
    return Inference(request.id, inputs, outputs)


def _json_length(header: str | None, body_length: int) -> int:
    if header is None:
        return body_length
    if not re.fullmatch(r"[0-9]{1,18}", header) or int(header) > body_length:
        raise BadRequest(
            f"{HEADER_LENGTH} is {quoted(header)}, but must be a length within the body's "
            f"{body_length} bytes"
        )
    return int(header)


def _parse(text: bytes, max_nesting: int) -> _Request:
    if text.count(b"[") + text.count(b"{") > max_nesting:
        brackets = np.frombuffer(_STRING.sub(b"", text).translate(None, _NOT_BRACKETS), np.uint8)
        steps = np.where(np.isin(brackets, list(b"[{")), np.int8(1), np.int8(-1))
        if steps.cumsum(dtype=np.int32).max(initial=0) > max_nesting:
            raise BadRequest(f"the JSON is nested more than {max_nesting} deep (--max-nesting)")
    try:
        return _decoder.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "; send NaN and Infinity as binary data" * (b"NaN" in text or b"Infinity" in text)
        raise BadRequest(f"the request is not valid: {error}{hint}") from None


def _check_inputs(inputs: list[_Input], model: HostedModel, max_elements: int) -> None:
    _check_names([given.name for given in inputs], model.inputs, "input")
    shapes = {name: each.example.shape for name, each in model.inputs.items() if each.is_optional}
    for given in inputs:
        try:
            model.inputs[given.name].check(given.datatype, given.shape, max_elements)
        except BadRequest as error:
            raise BadRequest(f"input {given.name!r}: {error}") from None
        shapes[given.name] = tuple(given.shape)
    sizes: dict[str, int] = {}
    for name, each in model.inputs.items():
        if name not in shapes:
            raise BadRequest(f"input {name!r} is missing")
        for dimension, length in zip(each.axes, shapes[name], strict=True):
            if dimension and sizes.setdefault(dimension, length) != length:
                raise BadRequest(
                    f"{dimension} is {length} in input {name!r}, but {sizes[dimension]} before it"
                )
    require_within(sizes, model.max_sizes)


def _wanted_outputs(request: _Request, model: HostedModel) -> dict[str, bool]:
    wanted = request.outputs or [*map(_Output, model.outputs)]
    _check_names([output.name for output in wanted], model.outputs, "output")
    default = (request.parameters or _NO_PARAMETERS).binary_data_output
    choices = {output.name: (output.parameters or _NO_PARAMETERS).binary_data for output in wanted}
    return {name: default if choice is None else choice for name, choice in choices.items()}


def _check_names(names: list[str], known: Mapping[str, object], kind: str) -> None:
    for i, name in enumerate(names):
        if name not in known:
            raise BadRequest(f"there is no {kind} {quoted(name)}; the model has {list(known)}")
        if name in names[:i]:
            raise BadRequest(f"{kind} {name!r} is named twice")


def encode(
    model: HostedModel, inference: Inference, results: Mapping[str, np.ndarray]
) -> tuple[bytes, dict[str, str]]:
    """The body of the response, and its headers."""
    outputs, blobs = [], []
    for name, is_binary in inference.outputs.items():
        array = results[name]
        output: dict[str, Any] = {
            "name": name,
            "datatype": tensors.DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if is_binary:
            blobs.append(tensors.to_binary(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = tensors.to_json(array)
        outputs.append(output)
    identity = {} if inference.id is None else {"id": inference.id}
    text = msgspec.json.encode(
        {"model_name": model.name, "model_version": model.version, **identity, "outputs": outputs}
    )
    if not blobs:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(text))}
    return b"".join([text, *blobs]), headers
