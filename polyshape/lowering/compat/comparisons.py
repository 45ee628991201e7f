"""The functions of JAX that compare sizes and need no guard for it, each with the reason.

A comparison anywhere else in JAX is a guard, which costs a variant and is never wrong. So a name
that JAX no longer has does no harm here. `tests/frontend/test_sweep.py` fails on one that is new.
"""

from __future__ import annotations

import os

from polyshape.lowering.compat.jaxprs import JAX_ROOT

# The start of the names of the files in which JAX reasons about symbolic sizes.
ALGEBRA_OF_SIZES = os.path.join(JAX_ROOT, "_src", "export", "shape_poly")
COMPARES_FOR_CALLER = frozenset(
    """
    core:definitely_equal core:definitely_equal_shape core:definitely_equal_one_of_dim
    core:is_empty_shape
    """.split()
)
_BY_REASON = {
    "It looks in a cache, where a miss only makes the entry again.": """
        core:ShapedArray.__new__ core:ShapedArray.to_tangent_aval core:ShapedArray.update
        core:ShapedArray.to_ct_aval
        pjit:_trace_for_jit pjit:_infer_params interpreters.batching:batch_jaxpr2
        """,
    "It asks whether to broadcast, and fails on sizes that look unequal. That makes a guard.": """
        lax.lax:_try_broadcast_shapes lax.lax:_broadcast_shapes_uncached
        lax.lax:_broadcast_in_dim_shape_rule lax.lax:broadcast_to numpy.util:_broadcast_arrays
        numpy.util:_where numpy.tensor_contractions:matmul numpy.einsum:_einsum
        numpy.vectorize:vectorize numpy.indexing:take_along_axis lax.linalg:_solve
        """,
    "It leaves out an op that would change nothing, such as a sum over an axis of size 1.": """
        lax.lax:broadcast_in_dim lax.lax:reshape lax.lax:_broadcast_in_dim_fwd_rule
        lax.lax:_unbroadcast lax.lax:_broadcast_in_dim_transpose_rule lax.lax:_maybe_broadcast
        interpreters.batching:broadcast_batcher numpy.indexing:_index_to_gather core:dilate_dim
        image.scale:_resize_nearest
        """,
    "It leaves out a gather, a scatter or a search of no elements.": """
        numpy.indexing:_gather numpy.indexing:_take ops.scatter:_scatter_impl numpy.setops:_in1d
        lax.slicing:_gather_batching_rule
        """,
    "It only works out a sharding, or chooses between two ways to move the same elements.": """
        lax.lax:_tile_abstract_eval lax.slicing:_get_sharding_for_varying_out_shape
        lax.lax:_tile_sharding_rule numpy.lax_numpy:diagonal
        """,
    "It works out a reshape's -1. Each reshape's count of elements is guarded afterwards.": """
        core:divide_shape_sizes numpy.array_methods:_compute_newshape
        """,
    "It checks bounds, and fails unless it knows the answer. That makes a guard.": """
        lax.slicing:_gather_shape_rule lax.slicing:_scatter_shape_rule
        lax.slicing:_slice_shape_rule
        """,
}
HARMLESS = frozenset(name for names in _BY_REASON.values() for name in names.split())
# These refuse an axis of size 0, and do nothing else with the answer. For a size that depends on
# data the program checks that: where the first kind has asked, and at the ops of the second.
REDUCES_ELEMENTS = frozenset({"numpy.reductions:_reduction"})
PICKS_ELEMENTS = frozenset(
    """
    numpy.lax_numpy:_argmax numpy.lax_numpy:_argmin lax.lax:_argminmax_shape_rule
    lax.slicing:_gather_shape_rule lax.slicing:_dynamic_slice_shape_rule
    """.split()
)
