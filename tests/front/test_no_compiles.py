import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets._observe.compiles import in_progress
from shapebuckets._observe.forbidding import compiles_are_forbidden


def ones(n):
    return np.ones(n, "f4")


def total(**options):
    return sb.bucketed({"x": "n"}, **options)(lambda x: x.sum())


def refusal(function, *args, **options):
    with pytest.raises(sb.CompileForbiddenError) as caught, sb.no_compiles(**options):
        function(*args)
    return str(caught.value)


def test_the_error_names_the_line_the_change_and_the_fix(compiles):
    @jax.jit
    def step(x):
        return x.sum()

    def train(n):
        return step(ones(n))

    step(ones(3))
    with sb.no_compiles():
        assert float(train(3)) == 3
    said = refusal(train, 4)
    assert f"test_no_compiles.py:{train.__code__.co_firstlineno + 1}: jit step" in said
    assert "x: axis 0 is 4, and was 3" in said
    assert "`sb.bucketed()`" in said
    assert (len(compiles), in_progress()) == (1, [])
    assert train(4) == 4


def test_an_eager_operation():
    def scale(n):
        return jnp.cosh(ones((n, 19)))

    scale(1)
    assert "in scale: eager cosh" in (said := refusal(scale, 2))
    assert "axis 0 is 2, and was 1" in said
    assert scale(2).shape == (2, 19)


@pytest.mark.parametrize(
    "use",
    [
        lambda f: f(ones(9)),
        lambda f: jax.grad(f)(ones(9)).sum(),
        lambda f: f.map(sb.each([ones(9), ones(10)]))[0],
        lambda f: f.warmup(ones(3), max_sizes={"n": 16}) and f(ones(9)),
    ],
    ids=["call", "grad", "map", "warmup"],
)
def test_a_bucketed_function_works_afterwards(use):
    f = total(on_unsupported="raise")
    f(ones(3))
    with sb.no_compiles():
        assert float(f(ones(5))) == 5
    assert "the bucket n=16 has no executable" in refusal(use, f)
    assert f.stats().compiles == 1
    assert use(f) == 9


def test_a_compile_inside_a_trace_does_not_make_the_function_fall_back():
    @sb.bucketed({"x": "n"}, on_unsupported="raise")
    def f(x):
        with jax.ensure_compile_time_eval():
            scale = jnp.sinh(np.zeros(23, "f4")).sum() + 2
        return x.sum() * scale

    assert "eager sinh" in refusal(f, ones(3))
    assert f(ones(3)) == 6
    assert f.explain(ones(3)).method == "symbolic"


def test_a_compile_behind_a_borrowed_bucket_is_reported_at_the_end():
    f, results = total(on_miss="borrow"), []
    f(ones(16))
    assert "the bucket n=8" in refusal(lambda: results.append(f(ones(3))))
    assert results == [3]
    assert f.explain(ones(3)).is_compiled


def test_a_thread_that_the_block_starts_finishes_and_then_the_block_raises():
    f, results = jax.jit(lambda x: x.sum()), []

    def in_parallel():
        with ThreadPoolExecutor(1, "helper") as pool:
            results.append(pool.submit(f, ones(3)).result())

    assert "the thread 'helper_0' compiled" in refusal(in_parallel)
    assert results == [3]


def test_an_older_thread_counts_only_if_asked():
    f = jax.jit(lambda x: x.sum())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threading.get_ident).result()
        with sb.no_compiles():
            assert not pool.submit(compiles_are_forbidden).result()
            assert pool.submit(f, ones(3)).result() == 3
        said = refusal(lambda: pool.submit(f, ones(4)).result(), all_threads=True)
    assert "axis 0 is 4, and was 3" in said


def test_a_task_that_outlives_the_block_may_compile():
    async def later():
        return jax.jit(lambda x: x.sum())(ones(3))

    async def main():
        with sb.no_compiles():
            task = asyncio.create_task(later())
        return await task

    assert asyncio.run(main()) == 3


def test_blocks_nest_and_decorate():
    @sb.no_compiles()
    def inner():
        return compiles_are_forbidden()

    assert inner()
    with sb.no_compiles():
        assert inner()
        assert compiles_are_forbidden()
    assert not compiles_are_forbidden()
