"""A bare `@bucketed`, which infers its spec."""

import jax
import numpy as np
import pytest
from helpers import assert_same, normal

import shapebuckets as sb


def loss(w, x, y):
    return ((x @ w - y) ** 2).mean()


def test_axes_that_change_together_share_a_dimension(compiles):
    f = sb.bucketed(loss)
    assert f.explain(normal(3), normal(3, 3), normal(3)).bucket is None
    for n in range(3, 17):
        args = normal(3), normal(n, 3), normal(n)
        np.testing.assert_allclose(f(*args), loss(*args), rtol=1e-5)
    assert len(compiles) == 3
    assert 'x: "n, _", y: "n"' in str(f.explain(*args))


def test_a_wrong_guess_costs_only_a_retrace():
    def outer(x, y):
        return x[:, None] * y - y.mean()

    f = sb.bucketed(outer)
    for n, m in ((3, 3), (4, 4), (5, 5), (5, 2), (1, 6), (0, 3), (7, 7)):
        assert_same(f(normal(n), normal(m)), jax.jit(outer)(normal(n), normal(m)))
    assert f.explain(normal(3), normal(3)).spec == {"x": "n", "y": "m"}


def test_broadcasting_ranks_and_errors_are_as_under_jit():
    def add(x, y):
        return x + y

    f = sb.bucketed(add)
    shapes = [([4], [4]), ([5], [5]), ([5], [1]), ([1], [6]), ([2, 6], [6]), ([], [3]), ([7], [7])]
    for a, b in shapes:
        assert_same(f(normal(*a), normal(*b)), jax.jit(add)(normal(*a), normal(*b)))
    with pytest.raises(TypeError, match="incompatible shapes"):
        f(normal(5), normal(6))


def test_a_function_that_cannot_be_bucketed_still_answers():
    f = sb.bucketed(lambda x: sum(x) / len(x))
    assert f(np.ones(3)) == 1
    with pytest.warns(sb.FallbackWarning):
        assert f(np.ones(4)) == 1


def test_a_callable_with_no_signature():
    assert sb.bucketed(jax.numpy.add)(np.ones(3), 1).tolist() == [2, 2, 2]
