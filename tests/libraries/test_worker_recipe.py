"""A Flax BERT with a decorator and with none, and the `[service]` extra beside transformers 4."""

import contextlib
import importlib.metadata
import json
import re
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
from helpers import ROOT, snippets

from shapebuckets_service.models import served

COMMAND = [sys.executable, "-m", "shapebuckets_service", "serve", "--port", "0"]
COMPILES = r"\w*compiles_total"
# From `transformers` on PyTorch; every 64th value is kept.
EMBEDDINGS = {
    "Hello": [-0.062772, 0.013188, 0.056107, -0.080744, -0.004633, -0.008696],
    "Padding must never change the answer.": [
        *(-0.014617, 0.080848, -0.014976, -0.015531, -0.078854, -0.058545)
    ],
}


@contextlib.contextmanager
def served_at(*arguments):
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "INFO ready" not in log:
                log += (line := process.stderr.readline())
                assert line, log
            yield re.search(r"listening on (http://[\w.:]+)", log)[1]
        finally:
            process.terminate()


def metric(url, pattern):
    with urllib.request.urlopen(f"{url}/metrics") as page:
        lines = re.findall(rf"^shapebuckets_{pattern}.* (\S+)$", page.read().decode(), re.MULTILINE)
    return sum(map(float, lines))


def embeddings(url, model, texts, **fields):
    body = json.dumps({"model": model, "input": texts, **fields}).encode()
    with urllib.request.urlopen(f"{url}/v1/embeddings", body) as answer:
        return [each["embedding"][::64] for each in json.load(answer)["data"]]


def test_the_recipe_gives_the_reference_and_compiles_nothing_once_it_is_ready(tmp_path):
    (tmp_path / "flax_bert.py").write_text(snippets(ROOT / "docs/openai.md", "python")[-1])
    with served_at(f"{tmp_path}/flax_bert.py:model", "--max-batch", "2") as url:
        before, texts = metric(url, COMPILES), [*EMBEDDINGS] * 9
        vectors = embeddings(url, "bert", [*texts, "word " * 70])
        np.testing.assert_allclose(vectors[:-1], [*map(EMBEDDINGS.get, texts)], atol=1e-4)
        assert metric(url, COMPILES) == before > 0


def test_the_example_with_no_decorator_gives_the_reference_and_compiles_nothing_once_it_is_ready():
    with served_at(f"{ROOT}/examples/unmodified/flax_embedder.py:model") as url:
        before = metric(url, COMPILES)
        vectors = embeddings(url, "embed", [*EMBEDDINGS])
        np.testing.assert_allclose(vectors, [*EMBEDDINGS.values()], atol=1e-4)
        texts = ["word " * n for n in (*range(12), *range(14, 255, 8))]
        assert len(embeddings(url, "embed", texts)) == len(texts)

        long = "A bucket holds every length up to its edge. " * 40
        (cut,) = embeddings(url, "embed", [long], truncate=True)
        expected = [-0.03797, 0.018202, -0.062677, -0.027553, -0.050608, -0.010843]
        np.testing.assert_allclose(cut, expected, atol=1e-4)
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            embeddings(url, "embed", [long])
        refusal.value.close()
        assert metric(url, COMPILES) == before > 0
        assert metric(url, 'hits_total.*function="encode"') == len(EMBEDDINGS) + len(texts) + 1


def test_a_built_in_model_runs_beside_a_current_transformers_4():
    assert importlib.metadata.version("transformers").startswith("4.5")
    vectors = served.embedder().function([*EMBEDDINGS]).outputs["embedding"]
    np.testing.assert_allclose(vectors[:, ::64], [*EMBEDDINGS.values()], atol=1e-4)
