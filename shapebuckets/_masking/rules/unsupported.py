"""The primitives that have no rule, each with the way around it."""

_BY_HAND = "keep the varying axis out of it, or mask it by hand with `sb.pad_to_bucket`"

# Their Python function may hold a size in its closure, where no trace can see it.
NEEDS_EXACT_SHAPES = frozenset(["pure_callback", "io_callback", "debug_callback"])

UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "a callback must see true shapes and sizes; call it outside the bucketed function": (
        *sorted(NEEDS_EXACT_SHAPES),
    ),
    "it would print the padding; print a fixed-size summary, such as `x.sum()`": ("debug_print",),
    "its bits depend on the whole shape; use `jax.random` with the default threefry keys": (
        "rng_bit_generator",
        "rng_uniform",
    ),
    "each draw depends on the others in the array; `jax.vmap` over keys from `jax.random.split`": (
        "random_poisson",
    ),
    "collectives are not masked; " + _BY_HAND: (
        "all_gather",
        "all_to_all",
        "axis_index",
        "pbroadcast",
        "pmax",
        "pmin",
        "ppermute",
        "psum",
        "ragged_all_to_all",
        "reduce_scatter",
        "shard_map",
    ),
    "a token has no axis that could vary": ("after_all", "create_token"),
    _BY_HAND: (
        "cholesky_update",
        "ormqr",
        "ragged_dot_general",
        "scaled_dot",
        "select_and_scatter",
        "symmetric_product",
    ),
}


def advice(primitive: str) -> str:
    known = (way for way, names in UNSUPPORTED.items() if primitive in names)
    return next(known, f"it has no masking rule; {_BY_HAND}, or see `sb.register_rule`")
