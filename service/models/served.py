"""The built-in models and other checkpoints, as `Model`s."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
import numpy as np

import shapebuckets as sb

from .. import BadRequest, Model, Result
from ..errors import UserError
from ..worker.settings import MAX_CONTEXT
from . import encoders, generation, minilm, modules, smollm
from .hub import Checkpoint
from .sampling import Sampler

MAX_TEXTS = 2048  # as at OpenAI, whose clients count on it

_Stop = Annotated[str, msgspec.Meta(max_length=256)]
_SAMPLING = {
    "max_tokens": Annotated[int, msgspec.Meta(ge=1, lt=2**31)],
    "temperature": Annotated[float, msgspec.Meta(ge=0, le=2)],
    "top_p": Annotated[float, msgspec.Meta(ge=0, le=1)],
    "top_k": Annotated[int, msgspec.Meta(ge=0)],
    "repetition_penalty": Annotated[float, msgspec.Meta(ge=0.01, le=100)],
    "seed": int,
    "stop": _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=16)],
    "raw": bool,
    "ignore_eos": bool,
}
_ENCODER_TYPES = "bert", "roberta", "xlm-roberta"
_ENCODERS = re.compile(
    r"(Bert|Roberta|XLMRoberta)(Model|For(MaskedLM|PreTraining|SequenceClassification))"
)


class _Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str
    name: NotRequired[str]


class _Architecture(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


def embedder(buckets: str | None = None, *, fast_matmul: bool = False) -> Model:
    return _embedding_model(minilm.Embedder(_ladder(buckets), fast_matmul=fast_matmul), "embed")


def generator(max_positions: int = MAX_CONTEXT, *, fast_matmul: bool = False) -> Model:
    return _generating_model(smollm.Generator(max_positions, fast_matmul=fast_matmul), "generate")


def from_checkpoint(
    source: str, directory: Path, max_positions: int, *, fast_matmul: bool = False
) -> Model:
    """`source` is a folder, or a repository with an optional `@revision`."""
    folder = directory / source
    if folder.is_dir():
        checkpoint, last = Checkpoint(source, folder=folder), folder.resolve().name
    elif found := re.fullmatch(r"((?:\w[\w.-]*/)?(\w[\w.-]*))(?:@(.+))?", source):
        checkpoint, last = Checkpoint(found[1], found[3]), found[2]
    else:
        raise UserError(f"{source} is neither a folder nor a repository such as OWNER/NAME")
    name = re.sub(r"^\W|[^\w.-]", "_", last, flags=re.ASCII)
    kind = checkpoint.peek("config.json", _Architecture)
    architecture = next(iter(kind.architectures or ()), None)
    if kind.model_type in _ENCODER_TYPES and _ENCODERS.fullmatch(architecture or "BertModel"):
        if modules.is_cross_encoder(checkpoint):
            ranker = encoders.CrossEncoder(checkpoint, name, fast_matmul=fast_matmul)
            return _ranking_model(ranker, name, source)
        encoder = encoders.Embedder(checkpoint, name, fast_matmul=fast_matmul)
        return _embedding_model(encoder, name, source)
    if kind.model_type == "llama" and architecture in (None, "LlamaForCausalLM"):
        model = generation.Generator(checkpoint, name, max_positions, fast_matmul=fast_matmul)
        return _generating_model(model, name, source)
    raise checkpoint.refusal(
        f"its architecture is {architecture or kind.model_type!r}, but --model reads only BERT and "
        "RoBERTa embedders and cross-encoders, and Llama; serve others as Python, with FILE.py:NAME"
    )


def _embedding_model(model: encoders.Embedder, name: str, openai_name: str | None = None) -> Model:
    def embed(text: np.ndarray, truncate: bool = False) -> Result:
        inputs = [model.fit(model.read(each)) for each in text]
        facts = _facts(inputs, truncate, "text")
        vectors = model.encode.map(model.weights, sb.each(each.ids for each in inputs))
        return Result({"embedding": np.array(vectors, np.float32).reshape(-1, model.width)}, facts)

    return Model(
        name,
        embed,
        example={"text": ["An example."]},
        max_sizes={"texts": MAX_TEXTS, "n": model.max_tokens},
        dims={"text": "texts"},
        out_dims={"embedding": "texts, _"},
        parameters={"truncate": bool},
        example_parameters={"truncate": True},
        openai_name=openai_name,
    )


def _ranking_model(model: encoders.CrossEncoder, name: str, openai_name: str) -> Model:
    def rerank(query: np.ndarray, documents: np.ndarray, truncate: bool = False) -> Result:
        first = model.read(query[0])
        pairs = [model.fit(first, model.read(each)) for each in documents]
        facts = _facts(pairs, truncate, "the query with document")
        ids, types = sb.each(each.ids for each in pairs), sb.each(each.types for each in pairs)
        return Result(
            {"score": np.array(model.score.map(model.weights, ids, types), np.float32)}, facts
        )

    return Model(
        name,
        rerank,
        example={"query": ["A question?"], "documents": ["An answer."]},
        max_sizes={"texts": MAX_TEXTS, "n": model.max_tokens},
        dims={"query": "1", "documents": "texts"},
        out_dims={"score": "texts"},
        parameters={"truncate": bool},
        example_parameters={"truncate": True},
        openai_name=openai_name,
    )


def _facts(inputs: Sequence[encoders.Tokens], truncate: bool, what: str) -> dict[str, Any]:
    """The response's parameters. A text is cut only on request, as its end may matter."""
    cut = [i for i, each in enumerate(inputs) if each.uncut_length]
    if cut and not truncate:
        first = inputs[cut[0]]
        raise BadRequest(
            f"{what} {cut[0]} has {first.uncut_length}, but this model's limit is "
            f'{len(first.ids)}; shorten it, or send "truncate": true',
            code="context_length_exceeded",
        )
    facts: dict[str, Any] = {"prompt_tokens": sum(len(each.ids) for each in inputs)}
    return facts | ({"truncated": ",".join(map(str, cut))} if cut else {})


def _generating_model(
    model: generation.Generator, name: str, openai_name: str | None = None
) -> Model:
    def generate(
        prompt: np.ndarray,
        *,
        max_tokens: int = 128,
        messages: Sequence[Mapping[str, str]] = (),
        raw: bool = False,
        ignore_eos: bool = False,
        stop: str | Sequence[str] = (),
        **sampling: Any,
    ) -> Iterator[Result]:
        ids = model.tokenize(messages or prompt[0], raw)
        stops = [stop] if isinstance(stop, str) else stop
        pieces = model.pieces(ids, max_tokens, Sampler(**sampling), stops, ignore_eos)
        for count, (text, reason) in enumerate(pieces, 1):
            usage = {"prompt_tokens": len(ids), "completion_tokens": count}
            yield Result({"text": [text]}, {"finish_reason": reason, **usage} if reason else {})

    return Model(
        name,
        generate,
        example={"prompt": ["Hello"]},
        max_sizes={"n": model.max_positions - 1},  # the last token is never read
        dims={"prompt": "1"},
        out_dims={"text": "1"},
        parameters=_SAMPLING | ({"messages": list[_Message]} if model.chat.template else {}),
        defaults=model.defaults,
        # A reply that ended at its first token would leave the decode step cold.
        example_parameters={"max_tokens": 4, "ignore_eos": True},
        openai_name=openai_name,
    )


def _ladder(text: str | None) -> encoders.Ladder | None:
    if text in (None, "adaptive"):
        return sb.Adaptive() if text else None
    rungs = [part.strip() for part in str(text).strip("[]").split(",")]
    if not all(rung.isdecimal() and 0 < int(rung) <= minilm.MAX_TOKENS for rung in rungs):
        raise UserError(
            f'--buckets is {text!r}; write "adaptive", or rungs up to {minilm.MAX_TOKENS}, '
            "such as 24,64,128"
        )
    return [*map(int, rungs), minilm.MAX_TOKENS]
