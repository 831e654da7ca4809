"""The primitives that have no rule, each with the way around it."""

from ..size import BY_HAND

_NAMES = {
    "its bits depend on the whole shape; use `jax.random` with the default threefry keys": """
        rng_bit_generator rng_uniform
    """,
    'each draw depends on the whole array; pass `method="approximate"`, or draw with NumPy': """
        random_poisson
    """,
    'cuDNN\'s attention is not masked; use `implementation="xla"`, or pad with `sb.pad_to_bucket` '
    "and pass the true lengths as `query_seq_lengths` and `key_value_seq_lengths`": """
        dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd_wrapper
    """,
    "mutable references are not masked; use `.at[...]` updates": "addupdate get new_ref swap",
    f"this collective is not masked; {BY_HAND}": """
        all_gather_done all_gather_reduced all_gather_reduced_start all_gather_start
        all_to_all_done all_to_all_start pbroadcast_done pbroadcast_dynamic pbroadcast_start
        pmax_scatter pmin_scatter ppermute_done ppermute_start precv preduced psend psum_done
        psum_invariant_start psum_start pxor ragged_all_to_all reduce_scatter_done
        reduce_scatter_start reduced_vary_cast unreduced_pmax unreduced_pmin unreduced_psum
        unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
        vary_unreduced_cast vary_unreduced_cast_p
    """,
    f"it is internal to JAX; {BY_HAND}": """
        after_all axis_index create_token custom_lin from_edtype platform_index tie to_edtype
    """,
    BY_HAND: """
        cholesky_update dot_general_ext dynamic_update_slice_async_done
        dynamic_update_slice_async_start geqp3 scaled_dot select_and_scatter symmetric_product
    """,
}
UNSUPPORTED = {way: tuple(names.split()) for way, names in _NAMES.items()}


def advice(primitive: str) -> str:
    known = (way for way, names in UNSUPPORTED.items() if primitive in names)
    return next(known, f"it has no masking rule; {BY_HAND}, or see `sb.register_rule`")
