"""One of the two processes of `test_processes.py`: `one_host.py PORT RANK`.

Each has two devices. It runs every scenario in turn, and prints the name of each that passes.
"""

import functools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import masked, normal
from jax import P, lax
from jax._src.lib import _jax as runtime
from meshes import mesh_of, on

import shapebuckets as sb
from shapebuckets._engine import processes
from shapebuckets._engine.tuning.learner import Learner
from shapebuckets._engine.tuning.tiers import Standing
from shapebuckets._jax import host_arrays

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def shared(data, *spec):
    """Each process gives only its own shards."""
    return jax.make_array_from_callback(data.shape, on(mesh_of(), *spec), data.__getitem__)


def assert_holds(array, expected, *spec):
    assert array.shape == expected.shape
    assert array.sharding.is_equivalent_to(on(mesh_of(), *spec), array.ndim), array.sharding
    for shard in array.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index], 1e-4, 1e-5)


def step(w, x):
    def loss(w, x):
        return lax.pmean(jnp.mean((x @ w) ** 2), "d")

    gradient = jax.shard_map(jax.grad(loss), mesh=mesh_of(), in_specs=(P(), P("d")), out_specs=P())
    return w - 0.1 * gradient(w, x), x - x.mean(0)


def train(function, shapes):
    """Steps on batches of these shapes, each checked against NumPy."""
    w = normal(3, 2)
    for each in shapes:
        x = normal(*each, 3)
        rows = x.reshape(-1, 3)
        new, centred = function(shared(w), shared(x, "d"))
        w = w - 0.1 * rows.T @ (rows @ w) / len(rows)
        assert_holds(new, w)
        assert_holds(centred, x - x.mean(0), "d")


@scenario
def a_training_step_whose_sequences_vary():
    f = masked(step, {"x": "_, n, _"})
    train(f, [(4, 13)])
    with sb.no_compiles():
        train(f, [(4, 9), (4, 16), (4, 9)])


@scenario
def a_training_step_whose_split_axis_varies():
    f = masked(step, {"x": "n, _"}, buckets=[16, 64])
    f.warmup(shared(normal(3, 2)), shared(normal(8, 3), "d"), max_sizes={"n": 64})
    with sb.no_compiles():
        train(f, [(4,), (20,), (64,), (52,), (20,)])


@scenario
def the_same_on_an_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_arrays, "HOST_PLATFORMS", frozenset())
        train(masked(step, {"x": "n, _"}), [(20,)])


@scenario
def a_result_that_does_not_divide():
    f = masked(lambda x: x[x.shape[0] // 7 :], buckets=[32])
    assert_holds(f(shared(normal(20), "d")), normal(20)[2:])


@scenario
def different_sizes_raise_in_both():
    f = masked(lambda x: x.mean())
    for n in (20, 24, 40):  # so that neither has anything left to trace or compile
        f(shared(normal(n), "d"))
    for other in (24, 40):
        with pytest.raises(sb.SizeError, match=rf"(?=.*'n': 20)(?=.*'n': {other})"):
            f(shared(normal([20, other][jax.process_index()]), "d"))
    assert_holds(f(shared(normal(20), "d")), normal(20).mean())


@scenario
def adaptive_and_borrowing_ignore_what_one_process_saw_alone():
    f = masked(lambda x: x.mean(), buckets=sb.Adaptive(), on_miss="borrow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "review_is_due", lambda _: True)
        patch.setattr(Learner, "propose", lambda *_: reviews.append(1))
        reviews = []
        for _ in range(20 * jax.process_index()):
            f(normal(36))
        for n in (100, 36, 12):
            assert_holds(f(shared(normal(n), "d")), normal(n).mean())
    assert reviews == []
    assert f._engine.tally.borrows == 0


@scenario
def the_mode_serves_a_shape_until_one_process_finds_it_hot():
    f = jax.jit(lambda w, x: step(w, x))
    with sb.install(), pytest.MonkeyPatch.context() as patch:
        train(f, [(36,), (40,), (44,)])
        with sb.no_compiles():
            train(f, [(52,), (60,), (52,), (36,)])
        compiles = []
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **about: "backend_compile" in event and compiles.append(about)
        )
        patch.setattr(Standing, "is_hot", jax.process_index() == 1)
        train(f, [(52,)] * 3)
        assert len(compiles) == 1  # in both, though only one of them wanted it


@scenario
def the_mode_raises_for_different_sizes():
    f = jax.jit(lambda x: x.max())
    with sb.install():
        f(shared(normal(20), "d"))  # plain JAX would take its fast path for this from now on
        with pytest.raises(sb.SizeError, match=r"(?=.*\(20,\))(?=.*\(24,\))"):
            f(shared(normal([20, 24][jax.process_index()]), "d"))


@scenario
def a_call_that_the_other_never_makes_times_out():
    os.environ[processes.TIMEOUT_VARIABLE] = "1"
    if jax.process_index() == 0:
        with pytest.raises(TimeoutError, match="process 1 did not join the call of"):
            masked(lambda x: x.sum())(shared(normal(20), "d"))


def main(port, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    # Left alone, both the coordinator and the collectives would listen beyond the loopback.
    connect = runtime.make_gloo_tcp_collectives
    runtime.make_gloo_tcp_collectives = functools.partial(connect, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    for name, function in SCENARIOS.items():
        function()
        print(name, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
