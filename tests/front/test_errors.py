import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import shapebuckets as sb


def fit(x, y, k=1):
    return (x.sum(1) - y).mean() * k


XY = {"x": "n, _", "y": "n"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dims": {"z": "n"}}, ValueError, r"dims names 'z'.*\['x', 'y', 'k'\]; use one"),
        ({"dims": {"x": "n + 1"}}, ValueError, r"spec of 'x'.*'n \+ 1' for an axis; write a name"),
        ({"dims": {"x": "n,, _"}}, ValueError, r"spec of 'x'.*'' for an axis"),
        ({"dims": {"x": "..., n, ..."}}, ValueError, "more than one"),
        ({"dims": {"x": 0}}, TypeError, "spec of 'x' must be a string"),
        ({"dims": "n, _"}, TypeError, "dims must map parameter names"),
        ({"dims": XY, "static_argnames": "x"}, ValueError, "'x' is static or a size"),
        ({"size_argnames": "m"}, ValueError, "size_argnames names 'm'"),
        ({"size_argnames": {"k": lambda z: z}}, ValueError, "computes 'k' names 'z'"),
        ({"static_argnums": 3}, ValueError, "static_argnums has 3"),
        ({"static_argnums": 2, "donate_argnames": "k"}, ValueError, "cannot be donated"),
        ({"returns": "torch"}, ValueError, "returns must be one of .*'torch'"),
        ({"bucket": [8]}, TypeError, "'bucket' is not an option"),
        ({"buckets": 8}, TypeError, "buckets must be"),
        ({"buckets": sb.PowersOfTwo}, TypeError, "buckets must be"),
        ({"buckets": []}, ValueError, "buckets is empty"),
        ({"buckets": [8, 0]}, ValueError, "at least 1, not 0"),
        ({"dims": XY, "buckets": {"m": [8]}}, ValueError, r"buckets names 'm'.*\['n'\]"),
        ({"cache": 10}, TypeError, "sb.Cache"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        sb.bucketed(**options)(fit)


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        (
            {},
            (normal(5, 2), normal(6)),
            sb.SizeError,
            "5 in axis 0 of x, but 6 in axis 0 of y.*pass",
        ),
        (
            {},
            (normal(5), normal(5)),
            sb.SizeError,
            r"x has shape \(5,\).*'n, _' needs rank 2; give",
        ),
        ({}, (normal(5, 2), 1.0), sb.SizeError, r"y has shape \(\)"),
        ({}, (normal(3, 2), [1.0, 2.0, 3.0]), sb.SizeError, r"y\[0\] has shape \(\)"),
        ({"dims": {"x": "n, 3"}}, (normal(5, 2), 1.0), sb.SizeError, "fixes axis 1 at 3"),
        ({"dims": {"x": {"a": "n"}}}, (normal(5), 1), ValueError, "specs of 'x'.*not a prefix"),
        ({"buckets": [4]}, (normal(5, 2), normal(5)), sb.SizeError, "5 in axis 0 of x.*4; shorten"),
        ({"size_argnames": "k"}, (normal(5, 2), normal(5), -1), sb.SizeError, "'k' is -1; pass 0"),
        ({"size_argnames": "k"}, (normal(5, 2), normal(5), 2.5), TypeError, "'k' is 2.5; pass"),
        ({}, (normal(5, 2), normal(5), "s"), TypeError, "k is a str.*static_argnames"),
        ({"static_argnames": "k"}, (normal(5, 2), normal(5), []), ValueError, "'k' is a list"),
        ({}, (normal(5, 2),), TypeError, "missing 1 required positional argument: 'y'"),
    ],
)
def test_bad_calls(options, args, error, message):
    with pytest.raises(error, match=message):
        sb.bucketed(**{"dims": XY, **options})(fit)(*args)


@pytest.mark.parametrize("on_unsupported", ["exact", "raise"])
@pytest.mark.parametrize(
    "broken",
    [
        lambda x: x @ jnp.ones(3),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: {}["missing"],
        lambda x: x / (1 // (x.shape[0] - 11)),
        lambda x: "text",
    ],
)
def test_the_functions_own_error_is_the_one_that_jit_gives(broken, on_unsupported):
    x = normal(11)
    with pytest.raises(Exception) as expected:  # noqa: PT011
        jax.jit(broken)(x)
    with pytest.raises(expected.type) as got:
        sb.bucketed({"x": "n"}, on_unsupported=on_unsupported)(broken)(x)
    assert str(got.value)[:40] == str(expected.value)[:40]


def test_a_size_that_the_function_rejects_is_not_served_by_a_warm_bucket():
    f = sb.bucketed({"x": "n"})(lambda x: jax.lax.top_k(x, 3)[0])
    np.testing.assert_array_equal(f(np.arange(5.0)), [4, 3, 2])
    with pytest.raises(ValueError, match="top_k"):
        f(np.arange(2.0))
