"""The rest of `jit`'s surface, specs over trees, and warnings of what would be silent."""

import collections
import dataclasses
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict
from helpers import assert_same, masked, normal, run_python

import shapebuckets as sb


def centre(x):
    return x - x.mean()


def test_lower_gives_the_buckets_program_and_compiles_nothing(compiles):
    f = masked(centre)
    lowered = f.lower(jax.ShapeDtypeStruct((11,), np.float32))
    assert lowered.as_text() == f.lower(normal(13)).as_text()
    assert (compiles, f.stats().calls) == ([], 0)
    (padded,) = lowered.compile()(np.int32([11]), np.pad(normal(11), (0, 5)))
    assert_same(padded[:11], jax.jit(centre)(normal(11)))


def test_eval_shape_gives_true_shapes(compiles):
    def function(x, k):
        return {"rest": x[k:], "size": x.shape[0]}

    got = masked(function, static_argnums=1).eval_shape(jax.ShapeDtypeStruct((11,), np.int8), 2)
    assert got == jax.jit(function, static_argnums=1).eval_shape(np.zeros(11, np.int8), 2)
    assert sb.pad_to_bucket({"x": "n"}, "n")(centre).eval_shape(normal(5)).shape == (5,)
    assert compiles == []


def test_clear_cache_traces_again_and_leaves_other_functions():
    settings, cache, x = {"scale": 1.0}, sb.Cache(), np.ones(3, np.float32)
    f = masked(lambda x: x.sum() * settings["scale"], cache=cache)
    other = masked(centre, cache=cache)
    other(x)
    for scale in (1.0, 2.0):
        settings["scale"] = scale
        assert (f(x), jax.grad(f)(x)[0], jax.vmap(f)(x[None])[0]) == (3 * scale, scale, 3 * scale)
        assert len(cache) == 4
        f.clear_cache()
        assert len(cache) == 1


def test_compiler_options_reach_xla():
    good = masked(centre, compiler_options={"xla_cpu_enable_fast_math": False})
    assert_same(good(normal(5)), jax.jit(centre)(normal(5)))
    bad = masked(jnp.sum, {"a": "n"}, compiler_options={"no_such_option": True})
    for call in (bad, jax.grad(bad), lambda x: bad.map(sb.each([x, x]))):
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            call(normal(5))


@pytest.mark.parametrize(
    "decorator",
    [
        sb.bucketed({"x": "n"}, buckets=[6], cache=sb.Cache(3), name="sent"),
        sb.filter_bucketed({"x": "n"}, buckets=[6]),
        sb.pad_to_bucket({"x": "n"}, buckets=[6]),
    ],
)
def test_cloudpickle_sends_a_lambda_with_its_options(decorator):
    f = decorator(lambda x, k=2: x.sum() * k)
    f(np.ones(3))
    copy = pickle.loads(cloudpickle.dumps(f))
    assert (copy(np.ones(4)), copy.explain(np.ones(4)).bucket) == (8, {"n": 6})
    assert (f.stats().calls, copy.stats().calls) == (1, 1)


def test_pickle_sends_a_function_that_was_wrapped_under_another_name():
    assert_same(pickle.loads(pickle.dumps(masked(centre)))(normal(5)), jax.jit(centre)(normal(5)))


def test_a_function_of_main_reaches_a_process_with_another_main(tmp_path):
    sender = """
        import pickle, sys
        import cloudpickle, numpy as np, shapebuckets as sb

        @sb.bucketed({"x": "n"}, static_argnames="times")
        def doubled(x, times):
            return doubled(2 * x, times - 1) if times else x.sum()

        class Model:
            @sb.bucketed({"x": "n"})
            def total(this, x):
                return doubled(x, 1)

        for protocol in (2, 5):  # by name, as `multiprocessing` needs
            assert pickle.loads(pickle.dumps(doubled, protocol))._engine is doubled._engine
        with open(sys.argv[1], "wb") as file:
            cloudpickle.dump((doubled, Model().total), file)
    """
    run_python(sender, tmp_path / "sent")
    doubled, total = pickle.loads((tmp_path / "sent").read_bytes())
    assert (doubled(np.ones(3), 2), total(np.ones(3))) == (12, 6)


@pytest.mark.parametrize("n", [5, 8])
def test_a_64_bit_jax_array_with_x64_off(n):
    def function(x, ids, scale):
        return x[ids] * scale

    host = normal(n, dtype=np.float64), np.arange(n)[::-1], np.float64(2)
    with jax.enable_x64(True):
        wide = [*map(jnp.asarray, host)]
    f, expected = masked(function, {"x": "n", "ids": "n"}), jax.jit(function)(*host)
    assert_same(f(*wide), expected)
    assert_same(f.map(sb.each([wide[0]] * 2), *wide[1:]), [expected] * 2)


Batch = collections.namedtuple("Batch", "x scale")


@pytest.mark.parametrize("make", [dict, FrozenDict, collections.OrderedDict, Batch])
def test_a_dict_spec_names_only_the_keys_that_vary(make):
    def loss(data):
        return sum(leaf.mean() for leaf in jax.tree.leaves(data))

    f = masked(loss, {"data": {"batch": {"x": "n, _"}}})
    for n in (5, 7):
        data = {"batch": make(x=normal(n, 3), scale=normal(3)), "step": np.float32(1)}
        assert_same(f(data), jax.jit(loss)(data))
    assert f.stats().compiles == 1
    with pytest.raises(ValueError, match=r"\['batch'\] name the key 'y', but its keys are"):
        masked(loss, {"data": {"batch": {"y": "n, _"}}})(data)


def test_one_spec_over_a_tree_passes_over_scalars():
    adam = optax.adam(0.1)
    f = masked(lambda x, state: adam.update(x, state), {"x": "n, _", "state": "n, _"})
    for x in (normal(5, 2), normal(7, 2)):
        assert_same(f(x, adam.init(x)), jax.jit(adam.update)(x, adam.init(x)))
    assert f.stats().compiles == 1
    with pytest.raises(sb.SizeError, match=r"x\['a'\] has shape \(\)"):
        masked(lambda x: x, {"x": {"a": "n"}})({"a": np.float32(1), "b": normal(3)})


def test_a_change_in_place_is_reported_unless_it_is_returned():
    def count(totals, x):
        totals["seen"] += x.sum()
        return totals

    assert masked(count)({"seen": 1.0}, np.ones(3)) == {"seen": 4}
    lossy = masked(lambda totals, x: count(totals, x) and x.mean())
    with pytest.warns(sb.LostUpdateWarning, match="'totals' in place.*return the new") as seen:
        [lossy({"seen": 1.0}, np.ones(n)) for n in (3, 30)]
    assert len(seen) == 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Normal:
    mean: jax.Array
    batch_shape: tuple = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    ("dims", "argument", "message"),
    [
        ({"x": "n"}, lambda k: Normal(normal(k), (k,)), "static part of x.*build the rest inside"),
        (None, lambda k: [normal(3)] * k, r"number of arrays in x.*f\.map"),
        (None, lambda k: [normal(2 ** (3 + k // d % 3)) for d in (1, 3, 9)], r"in x is.*f\.map"),
    ],
)
def test_compiles_that_no_spec_would_prevent_are_reported(dims, argument, message):
    f = sb.bucketed(dims)(lambda x: sum(leaf.sum() for leaf in jax.tree.leaves(x)))
    with pytest.warns(sb.CacheWarning, match=message) as seen:
        [f(argument(k)) for k in range(5, 15)]
    assert len(seen) == 1


def test_a_ragged_list_under_one_spec_is_told_of_map():
    with pytest.raises(sb.SizeError, match=r"f\.map\(sb\.each"):
        masked(lambda x: x[0])([normal(3), normal(4)])


def test_padding_that_multiplies_a_large_call_is_reported_once():
    f = masked(lambda x: x[0, 0, 0, 0], {"x": "a, b, c, d"})
    f(np.ones((9,) * 4, np.int8))  # ten times the memory, but little of it
    with pytest.warns(sb.PaddingWarning, match="a=33.*a=64.*by 14.1, to 16 MiB") as seen:
        [f(np.ones((n,) * 4, np.int8)) for n in (33, 34)]
    assert len(seen) == 1
