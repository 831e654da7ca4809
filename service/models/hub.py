"""A model's files, from a folder or from the Hugging Face Hub and its local cache."""

import sys
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import jax
import msgspec
import numpy as np
import safetensors.numpy
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
from tokenizers import CompiledTokenizer, Tokenizer

from ..errors import UserError

T = TypeVar("T")
Weights = dict[str, Any]
"""The arrays by their names in the checkpoint, and under "config" what is static about them."""

_SETTINGS = ["config*.json", "*_config.json", "modules.json", "*Pooling/config.json", "*.jinja"]


class _Shards(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """The settings come first, so that a model that cannot be served costs no long download."""

    def __init__(self, source: str, revision: str | None = None, folder: Path | None = None):
        self.source = source
        self._is_local = folder is not None
        self._revision = revision
        self._folder = folder or self._download(_SETTINGS)
        self._revision = self._folder.name  # the commit, so that all the files come from one

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def text(self, name: str) -> str:
        try:
            return (self._folder / name).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise self.refusal(f"its {name} cannot be read ({error})") from None

    def read(self, name: str, kind: type[T], default: T | None = None) -> T:
        """A JSON file, which need not exist if there is a default."""
        if default is not None and not self.has(name):
            return default
        try:
            return msgspec.json.decode(self.text(name), type=kind)
        except msgspec.DecodeError as error:
            raise self.refusal(f"its {name} is not supported: {error}") from None

    def arrays(self) -> dict[str, jax.Array]:
        index = "model.safetensors.index.json"
        self._fetch("model.safetensors", index)
        names = ["model.safetensors"]
        if not self.has(names[0]) and self.has(index):
            self._fetch(*(names := sorted({*self.read(index, _Shards).weight_map.values()})))
        try:
            return {
                name: jax.device_put(array.astype(np.float32))
                for file in names
                for name, array in safetensors.numpy.load_file(self._folder / file).items()
            }
        except (OSError, safetensors.SafetensorError) as error:
            raise self.refusal(f"its weights cannot be read as safetensors ({error})") from None

    def tokenizer(self) -> CompiledTokenizer:
        self._fetch("tokenizer.json")
        text = self.text("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_str(text)
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        except ValueError as error:
            raise self.refusal(f"its tokenizer.json is not valid ({error})") from None

    def refusal(self, reason: str) -> UserError:
        return UserError(f"cannot serve {self.source}: {reason}")

    def _fetch(self, *names: str) -> None:
        if not self._is_local:
            self._download(list(names))

    def _download(self, patterns: list[str]) -> Path:
        if not sys.stderr.isatty():  # they would be lines of the log
            disable_progress_bars()
        try:
            folder = huggingface_hub.snapshot_download(
                self.source, revision=self._revision, allow_patterns=patterns
            )
        except Exception as error:  # the client raises its HTTP library's errors too
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"cannot download {self.source} from the Hugging Face Hub; check the name and the "
                f"network, or set HF_HOME to a cache that has it ({cause})"
            ) from error
        return Path(folder)


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    y: jax.Array = x @ weights[f"{name}.weight"].T
    return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y
