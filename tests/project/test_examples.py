import pkgutil
import runpy

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from helpers import ROOT, assert_same, normal

EXAMPLES = ROOT / "examples"
PRINTS = {
    "growing_cache.py": ["shape=(100, 16), capacity=(128, 16)", "(3, 16)", "positives: 3.0"],
    "hadamard_layer.py": ["7 -> (2, 7)", "6 calls", "2 compiles"],
    "numpy_indices.py": ["['birch' 'elm' 'ash' 'cedar' 'fir'] birch ['birch' 'elm']"],
    "ragged_batch.py": ["200 results of shape (8,)"],
    "train_equinox.py": ["fell: True", "100 calls", "2 compiles"],
    "train_linen.py": ["fell: True", "100 calls", "2 compiles"],
    "train_nnx.py": ["fell: True", "100 calls", "2 compiles"],
    "training_epoch.py": ["sum: 45", "weights: [ 1.  -2.   0.5]"],
    "variable_draws.py": ["50 calls", "0 fallbacks"],
}


def load(name, **options):
    if "nnx" in name:  # Flax may not have caught up with the newest JAX
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    return runpy.run_path(str(EXAMPLES / name), **options)


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.name)
def test_example_runs(file, capsys):
    load(file.name, run_name="__main__")
    printed = capsys.readouterr().out
    assert [text for text in PRINTS[file.name] if text not in printed] == [], printed


@pytest.mark.parametrize(
    ("framework", "jit"),
    [("equinox", "equinox:filter_jit"), ("nnx", "flax.nnx:jit"), ("linen", "jax:jit")],
)
def test_training_gives_the_losses_of_the_frameworks_own_jit(framework, jit):
    example = load(f"train_{framework}.py")
    train, step = example["train"], example["train_step"]
    expected = train(pkgutil.resolve_name(jit)(step.__wrapped__), 5)
    np.testing.assert_allclose(train(step, 5), expected, rtol=1e-4)
    assert step.stats().fallbacks == 0


def test_samplers_draw_the_same_bits_with_one_compile_per_bucket():
    samplers, key = load("variable_draws.py"), jax.random.key(7)
    for name, p in (("binomial", np.full(3, 0.4)), ("multinomial", np.array([0.1, 0.9]))):
        sampler = samplers[name]
        for n_max in (9, 13, 16, 17):
            n = np.array([2, n_max, 0])
            assert_same(sampler(key, p, n), sampler.__wrapped__(key, p, n))
        assert (sampler.stats().compiles, sampler.stats().fallbacks) == (3, 0)  # at 8, 16 and 32


def test_the_binomial_sampler_fits_scipy():
    binomial, count = load("variable_draws.py")["binomial"], 20_000
    draws = np.asarray(binomial(jax.random.key(0), np.full(count, 0.3), np.full(count, 11)))
    observed = np.bincount(np.minimum(draws, 8))
    reference = scipy.stats.binom(11, 0.3)
    expected = count * np.append(reference.pmf(range(8)), reference.sf(7))
    assert scipy.stats.chisquare(observed, expected).pvalue > 0.01


def test_the_hadamard_layer_matches_scipy_and_trains():
    layer, x = load("hadamard_layer.py")["Hadamard"](), normal(2, 6)
    expected = x @ scipy.linalg.hadamard(8)[:6, :6] / 6**0.5
    parameters = layer.init(jax.random.key(0), x)
    np.testing.assert_allclose(layer.apply(parameters, x), expected, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda p, x: layer.apply(p, x).sum()))(parameters, x)
    np.testing.assert_allclose(gradient["params"]["gain"], expected.sum(), atol=1e-5)
