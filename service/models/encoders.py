"""An embedder and a cross-encoder, from text to their bucketed functions."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

import shapebuckets as sb

from ..errors import BadRequest
from . import bert
from .hub import Checkpoint
from .layers import at_precision, options_for_texts
from .modules import read_modules
from .tokenizer import Tokenizer

Ladder = sb.PowersOfTwo | sb.Adaptive | list[int]

# A CPU multiplies eight tokens at a time, so rungs that are any closer save nothing.
_TOKENS_AT_A_TIME = 8
_RUNGS_PER_DOUBLING = 4

# Tokenizing takes many times a text's size in memory, so a huge text is read only in part.
_CHARACTERS_AT_FIRST = 2**16


class Text(NamedTuple):
    """A text's own tokens, without the special ones around it."""

    ids: list[int]
    is_whole: bool
    """If not, they are still far more than fit."""


class Tokens(NamedTuple):
    """What the model reads of a text or of a pair."""

    ids: np.ndarray
    types: np.ndarray
    uncut_length: str | None
    """In words, if it had to be cut."""


def _default_ladder(positions: int) -> list[int]:
    """8, 16 and so on up to 64, and then 80, 96, 112, 128, 160..."""
    ladder, step = sb.PowersOfTwo(steps=_RUNGS_PER_DOUBLING), _TOKENS_AT_A_TIME
    return sorted({ladder.rung(n) for n in range(step, positions + step, step)})


class _Encoder:
    """It reads `count` texts at a time."""

    def __init__(self, checkpoint: Checkpoint, count: int, fast_matmul: bool) -> None:
        self._fast_matmul = fast_matmul
        config, max_tokens, lowers_case = read_modules(checkpoint)
        self._tokenizer = Tokenizer(checkpoint, lowers_case)
        positions = config.max_position_embeddings - config.first_position
        self.max_tokens = int(min(max_tokens or self._tokenizer.max_tokens, positions))
        self.weights = bert.load_weights(checkpoint, config)
        self.ladder: Ladder = _default_ladder(positions)

        sample = self._tokenizer.backend.encode("a", "a" if count == 2 else None)
        types = sample.type_ids if self._tokenizer.gives_type_ids else [0] * len(sample.ids)
        owners = sample.sequence_ids
        parts = (
            (of, None if of is not None else id_, kind)
            for of, id_, kind in zip(owners, sample.ids, types, strict=True)
        )
        self._template: list[tuple[int | None, int | None, int]] = []
        """In order: which text goes here or else which special token, and its type."""
        for part, same in itertools.groupby(parts):
            self._template += same if part[0] is None else [part]
        self._room = self.max_tokens - owners.count(None)
        if self._room < count or not {*range(count)} <= {*owners}:
            raise checkpoint.refusal(f"its tokenizer leaves no text in {self.max_tokens} tokens")
        if max(types) >= len(self.weights["embeddings.token_type_embeddings.weight"]):
            raise checkpoint.refusal("its tokenizer gives token types past its type_vocab_size")

    def read(self, text: str) -> Text:
        length = _CHARACTERS_AT_FIRST
        while True:
            part = text[-length:] if self._tokenizer.cuts_start else text[:length]
            ids = self._tokenizer.encode(part, add_special_tokens=False)
            # Tokens near the cut may differ from the whole text's, so keep it far from the limit.
            if len(text) <= length or len(ids) > 4 * self.max_tokens:
                return Text(ids, len(text) <= length)
            length *= 2

    def fit(self, *texts: Text) -> Tokens:
        """Put the special tokens around them, after cutting them to `max_tokens` if need be."""
        lengths = [len(text.ids) for text in texts]
        kept = [
            text.ids[len(text.ids) - n :] if self._tokenizer.cuts_start else text.ids[:n]
            for text, n in zip(texts, _shares(lengths, self._room), strict=True)
        ]
        parts = [[id_] if of is None else kept[of] for of, id_, _ in self._template]
        ids = np.array([*itertools.chain(*parts)], np.int32)
        if ids.max(initial=0) >= len(self.weights["embeddings.word_embeddings.weight"]):
            raise BadRequest("a text has a token that the model has no embedding for")
        types = np.repeat(
            np.array([kind for *_, kind in self._template], np.int32), [*map(len, parts)]
        )
        if (excess := sum(lengths) - self._room) <= 0:
            return Tokens(ids, types, None)
        over = "" if all(text.is_whole for text in texts) else "over "
        return Tokens(ids, types, f"{over}{self.max_tokens + excess} tokens")

    def _bucketed(
        self, function: Callable[..., jax.Array], dims: dict[str, str], name: str
    ) -> sb.Bucketed[..., jax.Array]:
        options = options_for_texts()
        return sb.bucketed(
            dims, buckets=self.ladder, returns="numpy", name=name, compiler_options=options
        )(at_precision(function, self._fast_matmul))


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """How much of each text to keep. The longer of two is cut first, as in `transformers`."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


class Embedder(_Encoder):
    """Text in, vectors out."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        buckets: Ladder | None = None,
        *,
        fast_matmul: bool = False,
    ) -> None:
        super().__init__(checkpoint, 1, fast_matmul)
        config = self.weights["config"]
        self.width: int = min(config.width or config.hidden_size, config.hidden_size)
        self.ladder = buckets or self.ladder
        self.encode = self._bucketed(bert.encode, {"ids": "n"}, name)

    def tokenize(self, text: str) -> tuple[np.ndarray, bool]:
        """The tokens, and whether the text had to be cut to `max_tokens`."""
        tokens = self.fit(self.read(text))
        return tokens.ids, tokens.uncut_length is not None


class CrossEncoder(_Encoder):
    """A query and a document in, a score out."""

    def __init__(self, checkpoint: Checkpoint, name: str, *, fast_matmul: bool = False) -> None:
        super().__init__(checkpoint, 2, fast_matmul)
        labels = len(self.weights[f"{self.weights['config'].head[-1]}.weight"])
        if labels != 1:
            raise checkpoint.refusal(
                f"its id2label has {labels} labels, but a ranking needs one score"
            )
        self.score = self._bucketed(bert.score, {"ids": "n", "types": "n"}, name)
