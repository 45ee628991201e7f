"""The primitives that have no mask rule, and why. Their dimensions fall back."""

from __future__ import annotations

_GROUPS = {
    "draws numbers that depend on the shape": "rng_bit_generator rng_uniform raw_bits",
    "is a custom kernel with no registered padding rule": """
        ffi_call pallas_call custom_partitioning cudnn_fusion scaled_dot scaled_matmul
        scaled_matmul_wrapper dot_product_attention_bwd dot_product_attention_fwd
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
    """,
    "is a compiled program, which cannot be masked": "call_exported polyshape_call",
    "is a collective with no padding rule": """
        core_map all_gather_done all_gather_reduced all_gather_reduced_start all_gather_start
        all_to_all_done all_to_all_start inspect_sharding pbroadcast_done pbroadcast_dynamic
        pbroadcast_start pmax_scatter pmin_scatter ppermute_done ppermute_start precv preduced psend
        psum_done psum_invariant_start psum_start pxor ragged_all_to_all reduce_scatter_done
        reduce_scatter_start reduced_vary_cast reduced_vary_cast_p unreduced_pmax unreduced_pmin
        unreduced_psum unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
        vary_unreduced_cast vary_unreduced_cast_p
    """,
    "works on mutable state": """
        accum_grad_in_ref addupdate box_get box_set empty_ref free_ref freeze get log_extend
        log_read new_box new_log new_ref pin run_state swap unpin
    """,
    "places data in memory": """
        relayout with_memory_space_constraint dynamic_update_slice_async_start
        dynamic_update_slice_async_done
    """,
    "has scaled or sparse operands, in blocks that padding would cut": "dot_general_ext",
    "tags ops for XLA, and the tags would not follow the masks": """
        xla_metadata_call xla_metadata_value
    """,
    "takes no array of variable size": """
        after_all axis_index create_token platform_index shape_assertion
    """,
    "is internal to JAX's transformations and lowering": """
        broadcast_to call_hi_primitive_linearized check create_linear
        custom_jvp_call_jaxpr custom_lin dimension_size empty2 from_edtype iota_2x32_shape
        remat_opt select_and_scatter tie to_edtype unreachable
    """,
}

FALLBACKS = {name: reason for reason, names in _GROUPS.items() for name in names.split()}
