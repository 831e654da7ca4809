"""What the worker says at the start about a `Model` that is wrong, or will not serve well."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets_service import Model
from shapebuckets_service.errors import UserError
from shapebuckets_service.worker.lifecycle import Worker
from shapebuckets_service.worker.settings import Settings

X = np.ones(5, np.float32)


@sb.bucketed({"x": "n"})
def double(x):
    return 2 * x


def start(function, **changes):
    model = {"example": {"x": X}, "max_sizes": {"n": 8}} | changes
    with contextlib.closing(
        Worker([Model("m", function, **model)], Settings(max_batch=1))
    ) as worker:
        worker.warm_up()


@pytest.mark.parametrize("function", [double, lambda x: double(x)], ids=["bucketed", "plain"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_sizes": {"len": 8}}, r"max_sizes has \['len'\], but not 'n', a dimension of double"),
        (
            {"max_sizes": {"n": 8, "len": 8}},
            r"max_sizes has 'len', but the example meets only \['n'",
        ),
        ({"max_sizes": {"n": "8"}}, r"max_sizes\['n'\]"),
        ({"example": {"y": X}}, r"example has 'y', but the function's parameters are \['x'\]"),
        ({"bound": {"weights": X}}, "bound has 'weights', but"),
        ({"example": {"x": [X, X[1:]]}}, "the example's 'x' is not a tensor"),
        ({"dims": {"x": "a, b"}}, "its spec 'a, b' needs rank 2"),
    ],
)
def test_a_mistake_is_named_and_never_points_into_the_worker(function, changes, message):
    with pytest.raises(UserError, match=message) as raised:
        start(function, **changes)
    assert "/worker/" not in str(raised.value).replace(__file__, "")


def test_a_parameter_with_no_value_is_named():
    with pytest.raises(UserError, match="parameter 'scale' is in neither example nor bound"):
        start(lambda x, scale: double(x))


def test_a_decorator_may_supply_a_parameter(caplog):
    def scaled(x, scale):
        return np.asarray(double(x)) * scale

    start(functools.wraps(scaled)(lambda x: scaled(x, 3)))
    assert not caplog.records


@jax.jit
def jitted(x):
    return x + 1


def on_tokens(text):
    return jitted(np.frombuffer(text.item().encode(), np.uint8))


@jax.jit
def unrolled(x):
    return sum(x[i] for i in range(len(x)))


def eigenvalues(x):
    return jnp.linalg.eigvalsh(jnp.diag(x))


LIMITED = {"dims": {"x": "n"}, "max_sizes": {"n": 500}}


@pytest.mark.parametrize(
    ("function", "changes", "line", "fix"),
    [
        (jitted, {"max_sizes": {}}, "@jax.jit", "give max_sizes for 'x[0]'"),
        (on_tokens, {"example": {"text": "Hi"}, "max_sizes": {}}, "return jitted(np.", '"tokens"'),
        (unrolled, LIMITED, "@jax.jit", "jax.lax.scan"),
        (eigenvalues, LIMITED, "return jnp.linalg.eigvalsh", "must not vary"),
    ],
)
def test_plain_jax_that_cannot_be_covered_is_refused_with_its_line_and_fix(
    function, changes, line, fix
):
    jax.clear_caches()
    with pytest.raises(UserError) as raised:
        start(function, **changes)
    for part in (f"{__file__}:", line, fix, "--allow-fallback"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (jitted, {"dims": {"x": "_"}, "max_sizes": {}}),
        (lambda x: jnp.tanh(np.sum(np.asarray(double(x)))), {}),
        (lambda x: double(x.reshape(5)), {}),
    ],
)
def test_jax_on_fixed_shapes_and_a_model_that_rejects_other_lengths_are_fine(
    function, changes, caplog
):
    start(function, **changes)
    assert not caplog.records


def test_an_output_that_does_not_exist_is_a_warning(caplog):
    start(lambda x: double(x), out_dims={"y": "n"})
    assert caplog.messages == ["m: out_dims has 'y', but the outputs are ['output']"]
