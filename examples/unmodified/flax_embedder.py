"""A Flax BERT from `transformers`, served with no decorator. It needs "transformers<5" and flax.

shapebuckets serve examples/unmodified/flax_embedder.py:model
"""

import jax
import jax.numpy as jnp
import numpy as np
from transformers import AutoTokenizer, FlaxBertModel

from shapebuckets_service import BadRequest, Model

NAME, MAX_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 256

tokenizer = AutoTokenizer.from_pretrained(NAME)
bert = FlaxBertModel.from_pretrained(NAME)


@jax.jit
def encode(params, ids):
    vector = bert(ids, params=params).last_hidden_state[0].mean(0)
    return vector / jnp.linalg.norm(vector)


def tokenize(text, truncate):
    ids = tokenizer.encode(text, truncation=truncate, max_length=MAX_TOKENS if truncate else None)
    if len(ids) > MAX_TOKENS:
        raise BadRequest(f"a text has {len(ids)} tokens, but the limit is {MAX_TOKENS}")
    return np.array([ids], np.int32)


def embed(text, truncate=False):
    return {"embedding": np.stack([encode(bert.params, tokenize(x, truncate)) for x in text])}


model = Model(
    "embed",
    embed,
    example={"text": ["An example."]},
    dims={"text": "texts"},
    max_sizes={"texts": 64, "tokens": MAX_TOKENS},
    out_dims={"embedding": "texts, _"},
    parameters={"truncate": bool},
)
