"""`with_jax.py` as it would be written for PyTorch. `--compile` adds `torch.compile`."""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"

tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
model = AutoModel.from_pretrained(REPOSITORY).eval()
if "--compile" in sys.argv[3:]:
    model = torch.compile(model, dynamic=True)


@torch.inference_mode()
def embed(text: str) -> torch.Tensor:
    ids = tokenizer(text, truncation=True, max_length=256, return_tensors="pt").input_ids
    return torch.nn.functional.normalize(model(ids).last_hidden_state[0].mean(0), dim=0)


question, *texts = map(embed, Path(sys.argv[1]).read_text("utf-8").split("\n"))
np.save(sys.argv[2], [float(text @ question) for text in texts])
