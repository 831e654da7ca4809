"""Small programs that between them use every rule.

A case's parameters name its arguments; see `ARGUMENTS`. Its value is a function, or a function
and the sizes to try.
"""

import inspect

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from helpers import SIZES, integers, normal
from jax import lax


def _special(n):
    values = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 1.0, -np.nan], np.float32)
    return np.random.default_rng(n).choice(values, n)


def _positive_definite(n):
    return normal(n, n) @ normal(n, n).T / n + np.eye(n, dtype=np.float32)


def second(n):
    """The size of `m` that goes with `n`: also the bottom, middle and top of a bucket."""
    return {9: 1, 12: 5, 16: 8}.get(n, n // 2 + 1)


ARGUMENTS = {
    "x": ("n", lambda n: normal(n)),
    "y": ("m", lambda n: normal(second(n), seed=1)),
    "a": ("n, _", lambda n: normal(n, 3)),
    "b": ("n, m", lambda n: normal(n, second(n))),
    "i": ("n", lambda n: integers(-20, 20, n)),
    "j": ("m", lambda n: integers(-20, 20, second(n), seed=1)),
    "odd": ("n", _special),
    "square": ("n, n", _positive_definite),
    "matrices": ("n, _, _", lambda n: normal(n, 3, 3) + 3 * np.eye(3, dtype=np.float32)),
    "image": ("_, n, m, _", lambda n: normal(2, n, second(n), 2)),
    "k": (None, lambda n: np.int32({9: 100, 12: 7, 16: -3}.get(n, 1))),
    "key": (None, lambda n: jax.random.key(n)),
}

W = normal(3, 3, seed=2)
KERNEL = normal(3, 2, 2, 2, seed=3)
EXPERTS = normal(4, 3, 2, seed=4)
pivots = lax.linalg.lu_pivots_to_permutation
_UNARY = """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt
ceil cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p
log2 log2p1 logistic neg one_minus_square round rsqrt sign sin sinh sinpi sqrt square stop_gradient
tan tanh tanpi"""
_BINARY = "add atan2 atan2pi complex div eq ge gt le lt max min mul ne nextafter pow rem sub"
_INTEGER = """bitwise_and bitwise_or bitwise_xor div mulhi rem shift_left shift_right_arithmetic
shift_right_logical"""


def _lax(names):
    return [getattr(lax, name) for name in names.split() if hasattr(lax, name)]


def grad_of(function):
    return jax.grad(lambda x: jnp.sum(jnp.sin(function(x))))


def conv(image, kernel=KERNEL, strides=(1, 1), padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        image, kernel, strides, padding, dimension_numbers=numbers, **options
    )


def conv_and_gradients(image, **options):
    def loss(image, kernel):
        return jnp.sin(conv(image, kernel, **options)).sum()

    return conv(image, **options), jax.grad(loss, (0, 1))(image, KERNEL)


def pool(x, initial, op, window, strides, padding, **options):
    return lax.reduce_window(x, initial, op, window, strides, padding, **options)


def max_pool(a):
    return pool(a, -np.inf, lax.max, (3, 2), (2, 1), "SAME")


def cell(carry, row):
    carry = jnp.tanh(carry @ W + row)
    return carry, carry * 2


def collatz_steps(start):
    def step(state):
        value, count = state
        return jnp.where(value % 2 == 0, value // 2, 3 * value + 1), count + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (jnp.abs(start) + 1, 0))[1]


@jax.custom_vjp
def centred_gradient(x):
    return x * x.mean()


centred_gradient.defvjp(lambda x: (centred_gradient(x), x), lambda x, g: (g - g.mean() * x,))


@jax.custom_batching.custom_vmap
def custom_batched(x):
    return x - x.mean()


custom_batched.def_vmap(lambda _size, batched, x: (x - x.mean(1, keepdims=True), batched[0]))


def each_mode(update):
    return [update(mode) for mode in ("drop", "clip", "promise_in_bounds")]


def windows(a, j):
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0,))
    sizes = (a.shape[0] // 2, 3)
    return [lax.gather(a, j[:, None], numbers, sizes, mode=mode) for mode in ("clip", "fill")]


def scatter_windows(x, y, k):
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
    starts, updates = jnp.stack([k, 2, 8])[:, None], jnp.stack([y, y * 2, y * 3])
    return each_mode(lambda mode: lax.scatter_add(x, starts, updates, numbers, mode=mode))


def ragged_loss(a, experts, k):
    """By `k`, the groups stop short of the last row or run past it."""
    return jnp.sin(lax.ragged_dot(a, experts, jnp.array([2, 0, 1, jnp.abs(k)]))).sum()


def other_ciphers(i):
    bits = i.astype(np.uint32)
    return jax.extend.random.threefry2x32_p.bind(bits, bits + 1, bits + 2, bits + 3)


CASES = {
    # elementwise
    "unary": lambda x: [f(x) for f in _lax(_UNARY)],
    "binary": lambda x: [f(x, x * 0.3 + 1) for f in _lax(_BINARY)],
    "ternary": lambda x: [f(x, x, x) for f in _lax("fma fmuladd")] + [lax.clamp(-0.5, x, x * x)],
    "integer": lambda i: [f(i, i % 7) for f in _lax(_INTEGER)],
    "bits": lambda i: (lax.clz(i), lax.population_count(i), ~i, lax.select_n(i % 3, i, -i, i * 2)),
    "complex": lambda x: (z := x + 2j * x, z.conj(), z.real, z.imag, z.max(), z.prod() / 99),
    "powers": lambda x: (x**3, lax.reduce_precision(x, 5, 10), jnp.polyval(W[0], x)),
    "iterative": lambda x: (
        lax.igamma(p := jnp.abs(x) + 0.5, p * 2),
        lax.igammac(p, p),
        lax.igamma_grad_a(p, p),
        lax.polygamma(2.0, p),
        lax.zeta(p + 1, p),
        lax.betainc(p, p + 1, jax.nn.sigmoid(x)),
    ),
    "bitcast": lambda x: (
        small := lax.bitcast_convert_type(x, np.uint8),
        lax.bitcast_convert_type(small, np.int32).sum(),
    ),
    "identities": lambda x: (
        jnp.copy(x).sum(),
        lax.optimization_barrier((x, x + 1))[1].sum(),
        jax.device_put(x).sum(),
        jax.ad_checkpoint.checkpoint_name(x, "x").sum(),
        (jnp.empty(x.shape, int) * 0).sum(),
    ),
    "total order": lambda odd: [p.bind(odd, odd[::-1]) for p in (lax.eq_to_p, lax.lt_to_p)],
    "small floats": lambda x: [x.astype(t).max() for t in (jnp.bfloat16, jnp.float8_e4m3fn)],
    # layout
    "broadcast": lambda x, y: ((x[:, None] + y).T.sum(0), jnp.broadcast_to(1.0, x.shape).sum()),
    "iota": lambda x: (jnp.eye(x.shape[0]) @ x, jnp.tril(jnp.outer(x, x)).sum(), jnp.diag(x)),
    "stack": lambda a: (jnp.stack([a, a + 1], 1).sum(0), jnp.unstack(a, axis=1), a[:, None, 0]),
    "squeeze": lambda a: jnp.squeeze(a[:, :1], 1).mean(),
    "reshape whole": lambda image: image.reshape(2, 1, *image.shape[1:3], 2, 1).sum((2, 3)),
    "reshape merge": lambda b, a: (b.ravel(), a.T.ravel(), a.ravel(), jnp.cumsum(b.T.ravel())),
    "reshape split": lambda b: b.ravel().reshape(b.shape[::-1]),
    "reshape halves": lambda x: x[: x.shape[0] // 2 * 2].reshape(2, -1),
    "reshape even": (lambda x: x.reshape(-1, 2).sum(1), (10, 12, 16)),
    "reshape fortran": lambda image: image.reshape(-1, 4, order="F"),
    "reverse": lambda b: (b[::-1], b[:, ::-1], jnp.flip(b), jnp.rot90(b)),
    "tile": lambda x, y: (
        jnp.tile(x, 3),
        jnp.tile(x, (2, y.shape[0])),
        jnp.tile(W, (x.shape[0], 2)),
    ),
    "repeat": lambda a: (jnp.repeat(a, 2, 0), jnp.repeat(a, 2, 1), jnp.repeat(a[0], a.shape[0])),
    # slicing
    "slices": lambda x: (x[1:], x[:-1], x[-3:], x[2:5], x[::2], x[1::3], x[::-2], x[-1], x[:100]),
    "lax slice": lambda a: lax.slice(a, (a.shape[0] // 3, 1), (a.shape[0] - 1, 3), (2, 1)),
    "differences": lambda x: (x[2:] - x[:-2], jnp.diff(x, 2), jnp.gradient(x)),
    "table prefix": lambda x: x + jnp.arange(20.0)[: x.shape[0]],
    "split": lambda a: (jnp.split(a, [2, a.shape[0] - 3]), jnp.split(a, 3, 1)),
    "concatenate": lambda x, y: jnp.concatenate([W[0], x, y, W[1], x[1:], y]),
    "concatenate fixed axis": lambda a: jnp.concatenate([a, a + 1], 1).sum(0),
    "roll": lambda a, k: (jnp.roll(a, 2, 0), jnp.roll(a, k, 0), jnp.roll(a, a.shape[0] // 2, 0)),
    "dynamic slice": lambda a, y, k: (
        lax.dynamic_slice(a, (k, k), (4, 2)),
        lax.dynamic_slice_in_dim(a, k, y.shape[0]),
        lax.dynamic_slice_in_dim(a, k.astype(np.uint32), a.shape[0]),
        lax.dynamic_slice_in_dim(a, k.astype(np.int8), a.shape[0] - 2),
    ),
    "dynamic update": lambda x, y, k: (
        lax.dynamic_update_slice(x, W[0], (k,)),
        lax.dynamic_update_slice(x, y, (k,)),
        lax.dynamic_update_slice(jnp.ones(20), x, (k,)),
    ),
    "dynamic update 2d": lambda b, k: lax.dynamic_update_slice(jnp.ones((18, 9)), b, (k, k)),
    "pad": lambda b: [
        lax.pad(b, 7.0, config)
        for config in (
            [(1, 2, 0), (0, 3, 0)],
            [(-2, -3, 0), (1, 0, 2)],
            [(-3, 4, 1), (0, 0, 1)],
            [(b.shape[1], 20 - b.shape[0], 0), (b.shape[0] - 9, 0, 0)],
        )
    ],
    "pad to fixed": lambda x: jnp.pad(x, (256 - x.shape[0], 0), constant_values=1),
    "pad modes": lambda x: [jnp.pad(x, 3, mode) for mode in ("edge", "reflect", "mean")],
    "slice gradients": lambda x: grad_of(lambda x: jnp.concatenate([x[1::2], x[::-1], x[:3]]))(x),
    "derived sizes": lambda x, y: [
        jnp.arange(size).sum()
        for n, m in [(x.shape[0], y.shape[0])]
        for size in (n + m, n - 1, n // 2, m * n, 256 - n, min(n, 11), n % 5, n // m, 100 // n)
    ],
    # reductions
    "reductions": lambda b: [
        f(b, axis=axis)
        for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.mean, jnp.std, jnp.argmax, jnp.argmin)
        for axis in (0, 1, None)
    ],
    "logical reductions": lambda i: (
        jnp.all(i > -30),
        jnp.any(i > 30),
        lax.reduce_and(i | 5, [0]),
        lax.reduce_or(i & 6, [0]),
        lax.reduce_xor(i, [0]),
        jnp.argmin(i > -30),
        (-jnp.abs(i) - 1).max(),
        i.astype(np.uint8).min(),
    ),
    "reductions of non-finite": lambda odd: (
        jnp.argmax(odd),
        jnp.argmin(odd),
        jnp.nanmean(odd),
        jnp.nanmax(odd),
        jnp.argmax(jnp.full(odd.shape, -np.inf)),
    ),
    "custom reduction": lambda x, i: (
        lax.reduce(x, 0.0, lambda p, q: p + q + 0, [0]),
        lax.reduce((x, i), (-np.inf, 0), lambda p, q: (lax.max(p[0], q[0]), p[1] + q[1]), [0]),
    ),
    "cumulative": lambda b: [
        f(b, axis, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for axis, reverse in ((0, False), (0, True), (1, True))
    ],
    "products": lambda a, b: (a.T @ b, a @ W, jnp.einsum("nd,nm,km->dk", a, b, b), b @ b.T),
    "ragged products": lambda a, k: jax.value_and_grad(ragged_loss, (0, 1))(a, EXPERTS, k),
    "ragged batch": lambda matrices: jax.vmap(
        lambda m: lax.ragged_dot(m, m[None] * W[:2, :1, None], (m[0, :2] > 1).astype(int) + 1)
    )(matrices),
    "softmax": lambda b: (
        jax.nn.softmax(b, 0),
        jax.nn.logsumexp(b),
        grad_of(jax.nn.log_softmax)(b),
    ),
    "attention": lambda a: jax.nn.dot_product_attention(*[a[None, :, None]] * 3, is_causal=True),
    "norm gradient": lambda a: jax.grad(lambda a: jnp.linalg.norm(a, axis=1).mean())(a),
    # ordering
    "sort": lambda odd, i: (jnp.sort(odd), jnp.argsort(odd), jnp.argsort(odd, descending=True)),
    "sort integers": lambda i: (
        jnp.argsort(jnp.where(i > 0, 2**31 - 1, i)),
        jnp.argsort(i > 0),
        jnp.sort(i),
    ),
    "sort by two keys": lambda odd, i, x: (
        lax.sort((i % 2, odd, x), num_keys=2),
        jnp.lexsort((odd, i % 3)),
        jnp.argsort(lax.complex(odd, odd[::-1])),
    ),
    "sort rows": lambda b: (jnp.sort(b, 1), jnp.sort(b, 0), grad_of(jnp.sort)(b)),
    "quantiles": lambda a: (jnp.median(a, 0), jnp.percentile(a, jnp.array([10.0, 75.0]))),
    "top k": lambda odd, i, y: (
        lax.top_k(odd, 9),
        lax.top_k(jnp.minimum(i, 0) * 2**27, 9),
        lax.top_k(i, y.shape[0]),
        # The upper halves of the floats, since a GPU's `astype` may or may not keep a NaN's sign.
        lax.top_k(lax.bitcast_convert_type(odd, jnp.bfloat16)[:, 1], 9)[1],
    ),
    "approximate top k": lambda a: lax.approx_max_k(a, 2),
    # indexing
    "gather": lambda a, j: [
        a.at[j].get(mode=mode) for mode in ("fill", "clip", "promise_in_bounds")
    ],
    "gather fixed": lambda i: (jnp.asarray(W)[i], jnp.take(jnp.arange(5), i, mode="wrap")),
    "gather wrapped": lambda a, j: (
        jnp.take(a, j, 0, mode="wrap"),
        jnp.take(a, j.astype(np.int8), mode="wrap"),
        grad_of(lambda a: jnp.take(a, j, 0, mode="wrap"))(a),
    ),
    "gather small indices": lambda x, j: (x[j.astype(np.uint8)], jnp.take(x, j.astype(np.uint32))),
    "gather along": lambda b, i: jnp.take_along_axis(b, i[:, None] % 7, 1),
    "gather windows": windows,
    "gather under vmap": lambda b, i: jax.vmap(lambda row, at: row[at])(b, i),
    "gather gradient": lambda a, j: grad_of(lambda a: a[j])(a),
    "scatter": lambda x, j, y: [
        each_mode(lambda mode, op=op: getattr(x.at[j], op)(y, mode=mode))
        for op in ("add", "subtract", "multiply", "max", "min")
    ],
    "scatter set": lambda x, j: each_mode(lambda mode: x.at[j].set(5.0, mode=mode)),
    "scatter apply": lambda x, j: x.at[j].apply(jnp.cos),
    "scatter rows": lambda b, j: (b.at[j].add(1.0), b.at[:, j].add(1.0), b.at[2:-1].set(3.0)),
    "scatter slices": lambda x, y: (
        x.at[: y.shape[0]].add(y),
        jnp.ones(20).at[: x.shape[0]].set(x),
    ),
    "scatter windows": scatter_windows,
    "scatter under vmap": lambda b, i: jax.vmap(lambda row, at: row.at[at].add(1).at[1:].mul(2))(
        b, i
    ),
    "segments": lambda a, i, y: (
        jax.ops.segment_sum(a, i, y.shape[0]),
        jax.ops.segment_max(a, i % 3, 4),
        jnp.bincount(i, length=6),
    ),
    "nonzero": lambda i: jnp.nonzero(i > 0, size=i.shape[0], fill_value=-1),
    "searchsorted": lambda x: jnp.searchsorted(jnp.linspace(-2, 2, 20), x),
    # control flow
    "scan": lambda a: [lax.scan(cell, W[0], a, reverse=reverse) for reverse in (False, True)],
    "scan unrolled": lambda a: [
        lax.scan(cell, W[0], a, reverse=reverse, unroll=unroll)
        for reverse, unroll in ((False, 4), (True, 5), (False, True))
    ],
    "scan gradient": lambda a: grad_of(lambda a: lax.scan(cell, W[0], a)[1])(a),
    "scan fixed steps": lambda a: lax.scan(lambda c, v: (c + v.mean() + v, c.sum()), a[:, 0], a.T),
    "scan no steps": lambda x: lax.scan(lambda c, v: (c + v, c), 0.0, x[9:]),
    "map": lambda b: lax.map(lambda row: row - row.mean(), b),
    "fori": lambda x: lax.fori_loop(0, x.shape[0], lambda at, total: total + x[at] * at, 0.0),
    "while": lambda x: lax.while_loop(lambda v: (jnp.abs(v) > 0.1).any(), lambda v: v / 2, x),
    "while under vmap": lambda i: jax.vmap(collatz_steps)(i),
    "cond": lambda x, k: (
        lax.cond(x.sum() > 0, lambda: x / x.shape[0], lambda: x - x.max()),
        lax.switch(k, [jnp.mean, jnp.max, jnp.sum], x),
        lax.cond(k > 0, lambda: jnp.arange(x.shape[0]).sum(), lambda: k),
    ),
    "by platform": lambda x: lax.platform_dependent(x, cpu=jnp.mean, default=jnp.max),
    "checkpoint": lambda x: grad_of(jax.checkpoint(lambda x: x / x.sum()))(x + 3),
    "custom derivatives": lambda x: (
        centred_gradient(x),
        grad_of(centred_gradient)(x),
        jax.nn.relu(x).mean(),
        custom_batched(x),
    ),
    "composite": lambda x: lax.composite(lambda v: v - v.mean(), "my.centre")(x),
    "conjugate gradients": lambda square, x: jax.scipy.sparse.linalg.cg(square, x, maxiter=50)[0],
    "jacobian": lambda x: (jax.jacfwd(jax.nn.softmax)(x), jax.jacrev(jnp.cumsum)(x)),
    # convolution and pooling
    "conv same": conv_and_gradients,
    "conv strided": lambda image: conv_and_gradients(image, strides=(2, 3)),
    "conv dilated": lambda image: conv_and_gradients(image, rhs_dilation=(2, 2)),
    "conv transposed": lambda image: conv_and_gradients(
        image, padding=[(2, 1), (1, 1)], lhs_dilation=(2, 3)
    ),
    "conv cropped": lambda image: conv_and_gradients(image, padding=[(-1, -2), (1, 0)]),
    "conv depthwise": lambda image: jax.value_and_grad(
        lambda w: jnp.sin(conv(image, w, feature_group_count=2)).sum()
    )(KERNEL[:, :, :1]),
    "conv per example": lambda matrices: jax.vmap(
        lambda m: jax.grad(lambda w: conv(m[None, :, :2, None], w).max())(KERNEL[:, :, :1])
    )(matrices),
    "conv varying features": lambda b: lax.conv(b[None], b[None, :, :1], (1,), "SAME"),
    "conv varying kernel": lambda odd, y: lax.conv(odd[None, None], y[None, None], (1,), "VALID"),
    "pool": lambda b: [
        pool(b, initial, op, (3, 1), (2, 1), padding)
        for initial, op in ((-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add), (1.0, lax.mul))
        for padding in ("SAME", "VALID")
    ],
    "pool dilated": lambda x: pool(
        x, 0.0, lax.add, (3,), (2,), [(2, 1)], base_dilation=(2,), window_dilation=(3,)
    ),
    "pool whole axis": lambda b: pool(b, 0.0, lax.add, (b.shape[0], 1), (1, 1), "VALID"),
    "pool gradients": lambda a: (
        grad_of(max_pool)(a),
        grad_of(lambda a: pool(a, np.inf, lax.min, (2, 1), (2, 1), "VALID"))(a),
        grad_of(lambda a: pool(a, 0.0, lax.add, (4, 1), (3, 1), "SAME"))(a),
        jax.jvp(max_pool, (a,), (a * 2,)),
    ),
    "resize": lambda b: jax.image.resize(b, (7, b.shape[0]), "linear"),
    # random
    "bits of any shape": lambda key, b: [
        jax.random.bits(key, shape, dtype)
        for shape in (b.shape, (3, b.shape[0]), (b.shape[0], 3), (2, b.shape[1], 2))
        for dtype in (np.uint8, np.uint32)
    ],
    "split keys": lambda key, x: (
        keys := jax.random.split(key, x.shape[0]),
        jax.random.split(key, (2, x.shape[0])),
        jax.vmap(lambda each: jax.random.uniform(each, x.shape))(keys),
        keys[::-1],
        keys == keys[2],
    ),
    "key by key": lambda key, i: (
        keys := jax.vmap(jax.random.key)(i),
        jax.vmap(jax.random.fold_in, (None, 0))(key, i),
        jax.random.wrap_key_data(jax.random.key_data(keys)),
        jax.random.clone(keys),
    ),
    "cipher": other_ciphers,
    "distributions": lambda key, x: (
        jax.random.normal(key, (2, *x.shape)),
        jax.random.categorical(key, x, shape=(5,)),
        jax.random.choice(key, x, (4,)),
        jax.random.bernoulli(key, 0.5, x.shape),
    ),
    "gamma": lambda key, b: jax.value_and_grad(lambda b: jax.random.gamma(key, b * b + 1).sum())(b),
    # linear algebra
    "cholesky": lambda square, a: (
        factor := jnp.linalg.cholesky(square),
        jsl.cho_solve((factor, True), a),
        lax.linalg.triangular_solve(factor, a.T, lower=True, unit_diagonal=True),
    ),
    "cholesky gradient": lambda square: grad_of(jnp.linalg.cholesky)(square),
    "solve": lambda square, x: (
        jnp.linalg.solve(square[::-1], x),
        jnp.linalg.inv(square),
        jnp.linalg.slogdet(square[::-1]),
    ),
    "solve gradient": lambda square, x: grad_of(lambda s: jnp.linalg.solve(s, x))(square),
    "lu": lambda b: (parts := lax.linalg.lu(b), lax.linalg.lu(b.T), pivots(parts[1], b.shape[0])),
    "qr": lambda a, b: (jnp.linalg.qr(a), jnp.linalg.qr(b.T), jnp.linalg.qr(a, "complete")),
    "qr by parts": lambda a: (
        parts := jnp.linalg.qr(a, "raw"),
        lax.linalg.householder_product(parts[0].T, parts[1]),
    ),
    "ormqr": lambda a, b: [
        lax.linalg.ormqr(h.T, taus, b if left else b.T, left=left, transpose=transpose)
        for h, taus in (jnp.linalg.qr(a, "raw"), jnp.linalg.qr(b, "raw"))
        for left, transpose in ((True, True), (False, False))
    ],
    "svd": (lambda a: jnp.linalg.svd(a, full_matrices=False), (2, 3, 4, 5, 8, 9, 12, 16)),
    "svd wide": lambda a, b: (jnp.linalg.svd(a.T), jnp.linalg.svdvals(b)),
    "lstsq": lambda a, x: jnp.linalg.lstsq(a, x),
    "batched factorisations": lambda matrices: (
        jnp.linalg.svd(matrices),
        jnp.linalg.eigh(matrices),
        jnp.linalg.eigvals(matrices),
        jnp.linalg.inv(matrices),
        jsl.schur(matrices),
        lax.linalg.hessenberg(matrices),
        lax.linalg.tridiagonal(matrices),
    ),
    "tridiagonal solve": lambda a: lax.linalg.tridiagonal_solve(a[:, 0], a[:, 1] + 9, a[:, 2], a),
    # Fourier transforms
    "fft fixed axis": lambda a: jnp.fft.irfft(jnp.fft.rfft(a, axis=1), 3),
    "fft": lambda x: (z := jnp.fft.fft(x), jnp.fft.ifft(z * z), jnp.fft.fft(x, norm="ortho")),
    "real fft": lambda a: (z := jnp.fft.rfft(a, axis=0), jnp.fft.irfft(z, axis=0)),
    "fft of a given length": lambda x, y: (
        jnp.fft.irfft(jnp.fft.rfft(x), x.shape[0]),
        jnp.fft.rfft(x, x.shape[0] + y.shape[0]),
    ),
    "fft 2d": lambda b, a: (jnp.fft.fft2(b), jnp.fft.rfft2(b), jnp.fft.irfft2(jnp.fft.rfft2(a))),
    "fft gradient": lambda x: grad_of(lambda x: jnp.abs(jnp.fft.rfft(x)))(x),
    "frequencies": lambda x: (jnp.fft.rfftfreq(x.shape[0]), jnp.fft.fftshift(x)),
}


def prepared(name, usual_sizes=SIZES):
    """A case's function, its `dims`, and the arguments of each call to try."""
    function, sizes = CASES[name] if isinstance(CASES[name], tuple) else (CASES[name], usual_sizes)
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.name in ARGUMENTS]
    calls = [tuple(ARGUMENTS[each][1](n) for each in names) for n in sizes]
    return function, {each: ARGUMENTS[each][0] for each in names}, calls
