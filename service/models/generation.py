"""The decode loop, written for one sequence. The worker runs many of them in shared batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import shapebuckets as sb

from ..errors import BadRequest
from . import llama
from .chat import ChatFormat
from .generation_config import read_generation_config
from .hub import Checkpoint
from .layers import at_precision, options_for_texts
from .sampling import Sampler, StopFinder, TextStream
from .tokenizer import Tokenizer

Choose = Callable[[np.ndarray, Sequence[int]], int]
_GREEDY = Sampler()


class Piece(NamedTuple):
    """What one token adds to a reply. That may be no text, as a character may take several."""

    text: str
    finish_reason: str | None


class Generator:
    """Replies to prompts with a Llama checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, max_positions: int, *, fast_matmul: bool = False
    ) -> None:
        config = llama.read_config(checkpoint)
        generation = read_generation_config(checkpoint)
        self.max_positions = min(max_positions, config.max_position_embeddings)
        self.defaults, self._ends = generation.defaults, generation.ends
        self._tokenizer = Tokenizer(checkpoint)
        self._longest_token = max(map(len, self._tokenizer.backend.get_vocab()))
        self.chat = ChatFormat(checkpoint, self._tokenizer)
        self.weights = llama.load_weights(checkpoint, config)
        most = self.max_positions
        ladder = sb.PowersOfTwo(min(128, most), most)
        # A prompt's padding costs as much as its tokens. A rung here costs one compile, not one
        # for each batch size.
        prompt_ladder = sb.PowersOfTwo(min(48, most), most, steps=2)
        self.prefill = sb.bucketed(
            {"ids": "n"},
            buckets=prompt_ladder,
            returns="padded",
            name=f"{name}_prefill",
            compiler_options=options_for_texts(),
        )(at_precision(llama.prefill, fast_matmul))
        self.decode = sb.bucketed(
            {"cache": "_, n, _"},
            buckets=ladder,
            returns="padded",
            donate_argnames="cache",
            name=f"{name}_decode",
        )(at_precision(llama.forward, fast_matmul))

    def tokenize(self, prompt: str | Sequence[Mapping[str, str]], raw: bool = False) -> np.ndarray:
        """A conversation or a user's one message, in the chat format; with `raw`, plain text."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        characters = sum(len(message["content"] + message.get("name", "")) for message in messages)
        if characters > self.max_positions * self._longest_token:  # too long to be worth counting
            raise self._too_long(f"{characters} characters")
        if isinstance(prompt, str) and (raw or not self.chat.template):
            ids = self._tokenizer.encode(prompt)
        else:
            ids = self.chat.tokenize(messages)
        if len(ids) >= self.max_positions:
            raise self._too_long(f"{len(ids)} tokens")
        if not ids:
            raise BadRequest("the prompt is empty")
        if max(ids) >= len(self.weights["model.embed_tokens.weight"]):
            raise BadRequest("the prompt has a token that the model has no embedding for")
        return np.array(ids, np.int32)

    def tokens(
        self, ids: np.ndarray, most: int, choose: Choose = _GREEDY, ignore_eos: bool = False
    ) -> Iterator[int]:
        # A prompt keeps the device busy by itself, so batches of them would only cost compiles.
        ((logits, cache),) = self.prefill.map(self.weights, sb.each([ids]), max_batch=1)
        earlier = ids.tolist()
        for left in reversed(range(min(most, self.max_positions - len(ids)))):
            yield (token := choose(np.asarray(logits), earlier))
            if (token in self._ends and not ignore_eos) or not left:
                return
            earlier.append(token)
            logits, cache = self.decode(self.weights, cache, np.array([token], np.int32))  # type: ignore[arg-type]

    def pieces(
        self,
        ids: np.ndarray,
        most: int,
        choose: Choose = _GREEDY,
        stop: Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Iterator[Piece]:
        """One for each token. Only the last has a finish reason."""
        most, finder = min(most, self.max_positions - len(ids)), StopFinder(stop)
        stream = TextStream(self._tokenizer, ids.tolist())
        for count, token in enumerate(self.tokens(ids, most, choose, ignore_eos), 1):
            is_end = token in self._ends and not ignore_eos
            is_last = is_end or count == most
            text = finder.feed(stream.feed([] if is_end else [token], is_last), is_last)
            if is_end or finder.has_stopped:
                yield Piece(text, "stop")
                return
            yield Piece(text, "length" if is_last else None)

    def reply(self, prompt: str, most: int) -> Iterator[str]:
        """The greedy reply to one message, piece by piece."""
        return (piece.text for piece in self.pieces(self.tokenize(prompt), most))

    def _too_long(self, size: str) -> BadRequest:
        return BadRequest(
            f"the prompt takes {size}, but prompt and reply must fit in {self.max_positions} "
            "tokens; shorten it",
            code="context_length_exceeded",
        )
