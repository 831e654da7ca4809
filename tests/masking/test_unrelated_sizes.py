"""The rules, on programs in which nothing is known about how one size relates to another.

Each length in a concrete trace becomes a variable of its own, with its own capacity and a least
value below zero. A rule must then give the concrete answer or raise `CannotMask`.
"""

import itertools

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from cases import prepared
from helpers import assert_same, normal
from jax import lax

from shapebuckets import _jax
from shapebuckets._errors import CannotMask
from shapebuckets._masking.data_sizes import Definitions
from shapebuckets._masking.evaluate import Evaluator
from shapebuckets._masking.poison import poisoned
from shapebuckets._masking.size import Sizes
from shapebuckets._program.symbolic.session import Session, Specialization
from shapebuckets._program.symbolic.symbols import SymbolicInt
from shapebuckets._sizes.expr import Var
from shapebuckets._sizes.region import Region

LENGTHS = [
    "fft_lengths",
    "k",
    "length",
    "limit_indices",
    "new_sizes",
    "padding",
    "padding_config",
    "permutation_size",
    "reps",
    "shape",
    "sizes",
    "slice_sizes",
    "start_indices",
    "window_dimensions",
]


class Unrelated:
    """Rewrites a jaxpr, making a new variable of each length that `varies` picks."""

    def __init__(self, varies, lengths=LENGTHS):
        self.varies, self.lengths = varies, lengths
        self.session = Session({}, Specialization.NONE, ())
        self.session.close()
        self.ranges, self.spare = {}, itertools.cycle([1, 3, 0, 2, 5])

    def size(self, value):
        if isinstance(value, tuple | list):
            return tuple(map(self.size, value))
        if not self.varies(value):
            return value
        name = f"v{len(self.ranges)}"
        self.session.sizes[name] = int(value)
        self.ranges[name] = min(value, 0) - 2, value + next(self.spare)
        return SymbolicInt(Var(name), self.session)

    def parameter(self, name, value):
        if _jax.is_jaxpr(value):
            return self.jaxpr(value)
        if name in self.lengths:
            return self.size(value)
        if isinstance(value, tuple) and any(map(_jax.is_jaxpr, value)):
            return getattr(value, "_make", tuple)(self.parameter("", item) for item in value)
        return value

    def jaxpr(self, closed):
        closed = _jax.to_base_primitives(closed)
        jaxpr, consts = _jax.open_jaxpr(closed)
        renamed = {}

        def atom(old):
            if type(old) is jex.Literal or not isinstance(old.aval, _jax.ShapedArray):
                return old
            if old not in renamed:
                renamed[old] = jex.Var(old.aval.update(shape=self.size(old.aval.shape)))
            return renamed[old]

        def equation(old):
            params = {name: self.parameter(name, value) for name, value in old.params.items()}
            return old.replace([*map(atom, old.invars)], [*map(atom, old.outvars)], params=params)

        fields = {
            name: [*map(atom, getattr(jaxpr, name))] for name in ("constvars", "invars", "outvars")
        }
        new = jaxpr.replace(eqns=[*map(equation, jaxpr.eqns)], **fields)
        return jex.ClosedJaxpr(new, consts) if consts or closed is not jaxpr else new


def assert_right(function, arguments, rewriter):
    jaxpr = rewriter.jaxpr(jax.make_jaxpr(function)(*arguments))

    @jax.jit
    def run(values, *leaves):
        sizes = Sizes(
            Region(rewriter.ranges, ()), {}, dict(zip(rewriter.ranges, values, strict=True))
        )
        evaluator = Evaluator(sizes, {}, lambda x: poisoned(0, x), Definitions(sizes, {}, ()))
        results = evaluator.call(jaxpr, leaves)
        return [_jax.with_weak_type(result.array, False) for result in results]

    padded = run([*map(np.int32, rewriter.session.sizes.values())], *arguments)
    for got, expected in zip(padded, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        if jax.dtypes.issubdtype(got.dtype, jax.dtypes.prng_key):
            got, expected = map(jax.random.key_data, (got, expected))
        assert_same(np.asarray(got)[*map(slice, expected.shape), ...], np.asarray(expected), 2e-4)


# One or two for each rule that has several operands, or a length among its parameters.
SAMPLE = """binary, iterative, broadcast, stack, reshape split, tile, lax slice, split, concatenate,
dynamic slice, dynamic update, pad, products, custom reduction, sort by two keys, top k,
gather under vmap, gather windows, scatter windows, scatter under vmap, scan, scan fixed steps,
while under vmap, cond, conv varying features, conv varying kernel, pool whole axis, cipher,
ragged products, ragged batch, ormqr, lu, qr by parts, svd wide, tridiagonal solve, fft 2d"""


@pytest.mark.parametrize("name", [name.strip() for name in SAMPLE.split(",")])
def test_a_case_keeps_its_answer(name):
    function, _, calls = prepared(name)
    assert_right(function, calls[1], Unrelated(lambda size: size > 4))


def varying_once(size):
    """Only the first length of this size varies, so the others that equal it stay fixed."""
    seen = itertools.count()
    return lambda value: value == size and next(seen) == 0


TRAPS = {
    "a length of 1 broadcasts": (lambda a: a[:1] * a + jnp.broadcast_to(a[:1], a.shape), 1),
    "a length of 1 is squeezed": (lambda a: a[:1].squeeze(0).sum(), 1),
    "nothing is left": (lambda a: (jnp.concatenate([a[:0], a]), a[:0].sum(0)), 0),
    "k may exceed a fixed axis": (lambda a: lax.top_k(-jnp.abs(a[:, 0]), 4), 4),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_small_length_varies(name):
    function, size = TRAPS[name]
    assert_right(function, [normal(5, 3)], Unrelated(lambda value: value == size))


def test_a_length_of_1_varies_in_only_some_operands_of_a_select():
    every_other = itertools.cycle([False, True])
    assert_right(
        lambda x: lax.select(x > 0, x, -x), [normal(1)], Unrelated(lambda _: next(every_other))
    )


def test_an_axis_varies_where_the_transform_of_it_does_not():
    assert_right(jnp.fft.fft2, [normal(5, 6)], Unrelated(varying_once(5)))


@pytest.mark.parametrize("shape", [(6, 6), (7, 6), (10, 6), (11, 6), (6, 7), (6, 10), (6, 12)])
def test_singular_vectors_keep_their_signs_at_each_aspect_ratio(shape):
    rewriter = Unrelated(varying_once(max(shape)))
    rewriter.spare = itertools.repeat(9)
    assert_right(lambda a: lax.linalg.svd(a, full_matrices=False), [normal(*shape)], rewriter)


def test_a_parameter_that_is_not_a_length_may_not_vary():
    with pytest.raises(CannotMask, match=r"integer_pow.*`y` must not vary"):
        assert_right(lambda x: x**5, [normal(3)], Unrelated(lambda size: size == 5, ["y"]))
