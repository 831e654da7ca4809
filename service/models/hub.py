"""Fetches a model's files from the Hugging Face Hub, or from its local cache."""

from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
import tokenizers

from ..errors import UserError

Weights = dict[str, jax.Array]


def download(repository: str, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot download {name} of {repository} from the Hugging Face Hub; check the "
            f"network, or set HF_HOME to a cache that has it ({cause})"
        ) from error


def load_weights(repository: str) -> Weights:
    stored = safetensors.numpy.load_file(download(repository, "model.safetensors"))
    return {name: jax.device_put(array.astype(np.float32)) for name, array in stored.items()}


def load_tokenizer(repository: str) -> tokenizers.CompiledTokenizer:
    tokenizer = tokenizers.Tokenizer.from_file(download(repository, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
