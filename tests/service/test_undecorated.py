"""Models of plain `jax.jit`, eager `jnp` and NumPy."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hosted_models import Ready
from workers import running

import shapebuckets as sb
from shapebuckets._jax import caches

POOL = ThreadPoolExecutor(1)
double = sb.bucketed({"x": "n"})(lambda x: 2 * x)


def draws(sizes):
    rng = np.random.default_rng(1)
    return [(rng.normal(size=n) + rng.choice([-3, 0, 0, 3])).astype("f4") for n in sizes]


def assert_answers(ready, requests, expected):
    for request, got in zip(requests, ready.answers(requests), strict=True):
        assert type(got) is np.ndarray, (got, request)
        np.testing.assert_allclose(got, expected(**request), 1e-4, 1e-4, err_msg=str(request))


# Each is written for `jnp` and for NumPy alike.
PROGRAMS = {
    "a mask": lambda xp, x: xp.tanh(xp.asarray(x)[x > 0.5]),
    "a narrow mask": lambda xp, x: xp.sort(xp.asarray(x[(x > 2) & (x < 9)])),
    "two masks": lambda xp, x: xp.concatenate([xp.asarray(x)[x > 1], xp.asarray(x)[x < -1]]),
    "distinct values": lambda xp, x: xp.unique(np.round(x * 30)),
    "derived lengths": lambda xp, x: xp.concatenate([xp.diff(x), x[::3], xp.tile(x, 3)]),
    "a pool's thread": lambda xp, x: POOL.submit(xp.cumsum, x).result(),
    "around a decorator": lambda xp, x: xp.sin(double(xp.cos(x)) if xp is jnp else 2 * np.cos(x)),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_every_size_is_served_with_no_compile(program):
    ready = Ready(lambda x: program(jnp, x), max_sizes={"n": 3000})
    requests = [{"x": x} for x in draws([*range(1, 50), *range(50, 3000, 59), 3000])]
    assert_answers(ready, requests, lambda x: program(np, x))


def test_two_dimensions_vary_together():
    example, limits = {"x": np.ones((3, 4), "f4")}, {"n": 20, "d": 9}
    ready = Ready(jax.jit(lambda x: x @ x.T), example=example, dims={"x": "n, d"}, max_sizes=limits)
    requests = [{"x": x} for x in draws((n, d) for n in range(1, 21) for d in range(1, 10))]
    assert_answers(ready, requests, lambda x: x @ x.T)


def test_a_text_is_covered_up_to_its_tokens_and_one_far_past_them_is_the_clients_fault():
    def lengths(text, xp=jnp):
        return xp.cumsum(np.array([len(word) for word in text.item().split()], "f4"))

    ready = Ready(lengths, example={"text": "An example"}, dims={}, max_sizes={"tokens": 100})
    assert ready(text=np.array("a " * 5000, object)) == 400
    requests = [{"text": np.array("word " * n, object)} for n in range(1, 101)]
    assert_answers(ready, requests, lambda text: lengths(text, np))


def test_a_batched_function_is_covered_for_each_number_of_requests():
    def sums(x):
        longest = max(map(len, x))
        return [*np.asarray(jnp.sum(np.stack([np.pad(r, (0, longest - len(r))) for r in x]), 1))]

    model = Ready(sums, max_batch=6, batched=True).model
    for count in range(1, 7):
        xs, results = draws(range(7, 7 + 6 * count, 6)), []
        with sb.no_compiles():
            model.run([model.arguments({"x": x}, {}) for x in xs], results.extend)
        got = [each.outputs["output"] for each in results]
        np.testing.assert_allclose(got, [x.sum() for x in xs], atol=1e-4)


def test_a_parameter_in_max_sizes_is_covered_and_limited():
    def grow(x, steps=2, xp=jnp):
        for _ in range(steps):
            x = xp.concatenate([x, xp.mean(x, keepdims=True) + 1])
            yield x[-1:]

    ready = Ready(grow, parameters={"steps": int}, max_sizes={"n": 8, "steps": 20})
    requests = [{"x": x, "parameters": {"steps": k}} for x in draws([1, 3, 8]) for k in (1, 7, 20)]
    assert_answers(
        ready, requests, lambda x, parameters: np.hstack([*grow(x, **parameters, xp=np)])
    )
    assert ready({"steps": 21}, x=np.ones(1, "f4")) == 400


def test_a_model_with_fixed_shapes_stays_on_jaxs_own_fast_path():
    layer = jax.jit(lambda x: x + 1)
    ready = Ready(lambda x: layer(jnp.sin(x)), dims={"x": "_"}, max_sizes={})
    with jax.no_tracing(True):
        np.testing.assert_allclose(ready(x=np.zeros(5, "f4")), np.ones(5))


@pytest.mark.parametrize("changes", [{}, {"dims": {"x": "_"}, "max_sizes": {}}])
def test_eager_control_flow_is_still_served_once_old_traces_are_dropped(changes, monkeypatch):
    def step(_, total):
        return total + 1

    def run(x):
        total = jax.lax.fori_loop(0, 3, step, jnp.zeros(2))
        return jnp.sum(x) + jax.lax.cond(True, jnp.square, jnp.cos, total)

    ready = Ready(run, **changes)
    monkeypatch.setattr(caches, "_TRACES_BETWEEN_SWEEPS", 0)
    caches.bound_traces(1, also_the_users=True)
    assert_answers(ready, [{"x": x} for x in draws([5])], lambda x: x.sum() + np.full(2, 9))


def test_an_eager_scan_is_served_at_length_one():
    def step(x, _):
        return x.at[0].set(x.sum()), None

    ready = Ready(lambda x: jax.lax.scan(step, jnp.asarray(x), length=1)[0][0])
    assert_answers(ready, [{"x": x} for x in draws(range(1, 9))], lambda x: x.sum())


def test_a_stored_length_is_read_at_each_size():
    state = types.SimpleNamespace()
    mean = jax.jit(lambda x: x.sum() / state.length)

    def run(x):
        state.length = len(x)
        return mean(x)

    assert_answers(Ready(run), [{"x": x} for x in draws(range(1, 41))], lambda x: x.mean())


def in_a_loop(function):
    def step(_, x):
        return x.at[0].set(function(x))

    return functools.partial(jax.lax.fori_loop, 0, 1, step)


WRAPPERS = {
    "jit": jax.jit,
    "nested": lambda f: jax.jit(lambda x, inner=jax.jit(f): inner(x) + 0),  # noqa: B008
    "a Partial": lambda f: jax.jit(jax.tree_util.Partial(f)),
    "a checkpoint": lambda f: jax.jit(jax.checkpoint(f)),
    "a loop": in_a_loop,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_state_that_changes_after_the_warm_up_is_never_ignored_and_does_no_lasting_harm(
    wrap, caplog
):
    state = types.SimpleNamespace(negates=False)
    outer = wrap(lambda x: -x.sum() if state.negates else x.sum())
    ready = Ready(lambda x: np.asarray(outer(x)).flat[0], max_sizes={"n": 100})
    for n in range(1, 60):
        state.negates = True
        assert ready(x=np.ones(n, "f4")) == 500, n
        state.negates = False
        assert ready(x=np.ones(n, "f4")) == n
    assert "outer(x)" in caplog.text


MODEL = """
import jax, jax.numpy as jnp, numpy as np
from shapebuckets_service import Model

@jax.jit
def centred(x):
    return x - x.mean()

def run(x):
    return centred(jnp.asarray(x)) * 2

model = Model("m", run, {"x": np.ones(4, np.float32)}, dims={"x": "n"}, max_sizes={"n": 64})
"""


AS_ON_A_GPU = "from shapebuckets._jax import host_arrays; host_arrays.HOST_PLATFORMS = ()"


@pytest.mark.parametrize("prelude", ["", AS_ON_A_GPU], ids=["CPU", "accelerator"])
def test_a_real_worker_counts_each_request_and_promotes_no_shape(prelude, tmp_path):
    (tmp_path / "model.py").write_text(prelude + MODEL)
    with running(f"{tmp_path / 'model.py'}:model") as worker:
        before, sizes = worker.compiles(), [*range(1, 65), *[7] * 700]
        assert worker.metric("hits_total") == 0
        for n in sizes:
            status, answer = worker.infer("m", x=np.arange(n, dtype="f4"))
            assert status == 200, answer
            np.testing.assert_allclose(
                answer["outputs"][0]["data"], 2 * np.arange(n) - n + 1, atol=1e-4
            )
        assert (worker.compiles(), worker.metric("misses_total")) == (before, 0)
        assert worker.metric("hits_total", function="centred") == len(sizes)
        assert worker.metric("padded_elements_total", function="centred") > 0
        cards = {each["name"]: each for each in worker.request("/dashboard/data")[1]["functions"]}
        assert cards["centred"]["calls"] == len(sizes)
        assert [7, 701] in cards["centred"]["sizes"]["n0"]["observed"]
