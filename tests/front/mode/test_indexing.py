"""Under the mode, eager indexing by arrays is one call, and gives what plain JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal

import shapebuckets as sb
from shapebuckets._jax.entering import Entry


def picks(n, dtype=np.int32):
    """Some are negative, and some are out of bounds on either side."""
    return np.random.default_rng(n).integers(-n - 3, n + 3, n // 2).astype(dtype)


AS_ONE_CALL = {
    "a mask": lambda x: x[np.asarray(x)[:, 0] > 0],
    "a mask of two axes": lambda x: x[np.asarray(x) > 0],
    "NumPy's ints": lambda x: x[picks(len(x), np.int64)],
    "two arrays": lambda x: x[picks(len(x)), picks(len(x)) % 6],
    "other axes": lambda x: x[None, picks(len(x)), ..., :],
    "filling": lambda x: x.at[picks(len(x))].get(mode="fill"),
    "no wrapping": lambda x: x.at[picks(len(x))].get(mode="clip", wrap_negative_indices=False),
}
OTHERS = {
    "JAX's ints": lambda x: x[jnp.asarray(picks(len(x)))],
    "a weak type": lambda x: jnp.full(len(x), 2.0)[picks(len(x))],
    "an int beside an array": lambda x: x[picks(len(x)), len(x) % 6],
    "a slice beside an array": lambda x: x[picks(len(x)), 1 : len(x) % 6],
    "a fill value": lambda x: x.at[picks(len(x))].get(mode="fill", fill_value=len(x)),
    "an array as a flag": lambda x: x.at[picks(len(x))].get(unique_indices=jnp.array(False)),
    "narrow ints": lambda x: x[picks(len(x), np.int8)],
    "ints past 32 bits": lambda x: x[np.array([2**32 - 1, 1])],
    "no index": lambda x: x[np.zeros(0, np.int32)],
    "a bool": lambda x: x[True, picks(len(x))],
}


@pytest.mark.parametrize("name", AS_ONE_CALL | OTHERS)
def test_it_gives_what_plain_jax_gives(name):
    index, device = (AS_ONE_CALL | OTHERS)[name], jax.devices()[1]
    arrays = [jax.device_put(normal(n, 6), device) for n in (40, 43, 50, 57, 45)]
    with sb.install():
        got = [*map(index, arrays)]
    expected = [*map(index, arrays)]
    assert_same(got, expected)
    assert [(x.device, x.committed) for x in got] == [(x.device, x.committed) for x in expected]


@pytest.mark.parametrize("name", AS_ONE_CALL)
def test_a_new_size_is_one_call(name, monkeypatch):
    calls, split, x = [], Entry.split, jnp.asarray(normal(71, 6))
    monkeypatch.setattr(Entry, "split", lambda self: calls.append(self) or split(self))
    jax.clear_caches()
    with sb.install():
        AS_ONE_CALL[name](x)
    assert len(calls) == 1


def test_a_wrong_index_has_jaxs_error():
    x = jnp.ones((9, 4))
    with sb.install(), pytest.raises(ValueError, match="Incompatible shapes"):
        x[np.arange(3), np.arange(2)]


def test_it_runs_with_jit_disabled():
    with sb.install(), jax.disable_jit():
        assert jnp.arange(5)[np.array([-1, 2])].tolist() == [4, 2]
