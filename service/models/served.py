"""The built-in models, as `Model`s."""

import itertools

import numpy as np

import shapebuckets as sb

from .. import BadRequest, Model
from ..errors import UserError
from . import minilm, smollm

MAX_TEXTS = 256
MAX_POSITIONS = 512


def embedder(buckets: str | None = None) -> Model:
    model = minilm.Embedder(_ladder(buckets))

    def embed(text: list[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Each request has any number of texts, and all go through one `map`."""
        tokens = [model.tokenize(each)[0] for request in text for each in request]
        vectors = iter(model.encode.map(model.weights, sb.each(tokens)))
        rows = ([*itertools.islice(vectors, len(request))] for request in text)
        return [{"embedding": np.array(r, np.float32).reshape(-1, minilm.WIDTH)} for r in rows]

    return Model(
        "embed",
        embed,
        example={"text": ["An example."]},
        max_sizes={"texts": MAX_TEXTS, "n": minilm.MAX_TOKENS},
        dims={"text": "texts"},
        out_dims={"embedding": "texts, _"},
        batched=True,
    )


def generator() -> Model:
    model = smollm.Generator(MAX_POSITIONS)

    def generate(prompt: np.ndarray, max_tokens: np.ndarray) -> dict[str, list[str]]:
        if max_tokens[0] < 1:
            raise BadRequest(f"max_tokens is {max_tokens[0]}; ask for at least 1")
        return {"text": ["".join(model.reply(prompt[0], int(max_tokens[0])))]}

    return Model(
        "generate",
        generate,
        example={
            "prompt": ["What is the capital of France?"],
            "max_tokens": np.array([128], np.int32),
        },
        max_sizes={"n": MAX_POSITIONS},
        optional=["max_tokens"],
        dims={"prompt": "1", "max_tokens": "1"},
        out_dims={"text": "1"},
    )


def _ladder(text: str | None) -> sb.PowersOfTwo | sb.Adaptive | list[int]:
    if text in (None, "adaptive"):
        return sb.Adaptive() if text else sb.PowersOfTwo()
    rungs = [part.strip() for part in str(text).strip("[]").split(",")]
    if not all(rung.isdecimal() and 0 < int(rung) <= minilm.MAX_TOKENS for rung in rungs):
        raise UserError(
            f'--buckets is {text!r}; write "adaptive", or rungs up to {minilm.MAX_TOKENS}, '
            "such as 24,64,128"
        )
    return [*map(int, rungs), minilm.MAX_TOKENS]
