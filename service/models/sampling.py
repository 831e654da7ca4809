"""Choosing each token of a reply, and finding where the reply stops."""

from collections.abc import Sequence

import numpy as np


class Sampler:
    """It has its own random numbers, so a seed gives the same reply whatever else is running."""

    def __init__(self, temperature: float = 0, top_p: float = 1, seed: int | None = None) -> None:
        self._temperature = temperature
        self._top_p = top_p
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)

    def __call__(self, logits: np.ndarray) -> int:
        if self._temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # a tiny temperature gives -inf, and so a weight of 0
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p < 1:
            ranked = np.sort(weights)[::-1]
            totals = ranked.cumsum()
            weights[weights < ranked[totals.searchsorted(self._top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        return int(totals.searchsorted(self._random.random() * totals[-1], side="right"))


class StopFinder:
    """Passes text on as it comes, but holds back what may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.has_stopped = False

    def feed(self, piece: str, is_last: bool) -> str:
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
