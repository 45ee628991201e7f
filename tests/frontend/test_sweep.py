"""JAX's public functions: each comparison of sizes in them is classified, and each answer right."""

import pytest

from polyshape.frontend.symbolic import resizing, sites
from polyshape.lowering import compat
from tests.frontend import sweep

PARTS = 12
# The functions of JAX, of any supported version, whose comparisons are meant to be guards. One
# that is new belongs here or, with its reason, in `lowering/compat/comparisons.py`.
GUARDS = set(
    """
    core:canonicalize_slice core:cmp_shape_shd_mat_memsp image.scale:_resize
    lax.ann:_approx_top_k_abstract_eval lax.ann:_approx_top_k_shape_rule
    lax.control_flow.loops:_batch_and_remainder lax.convolution:_conv_general_dilated_batch_rule
    lax.convolution:_conv_general_dilated_transpose_rhs lax.fft:fft_abstract_eval
    lax.lax:_check_shapelike lax.lax:_clamp_shape_rule lax.lax:_compute_squeeze_shape
    lax.lax:_concatenate_shape_rule lax.lax:_dot_general_shape_rule lax.lax:_reshape_shape_rule
    lax.lax:_select_shape_rule lax.lax:_sort_abstract_eval lax.lax:_split_shape_rule
    lax.lax:_top_k_abstract_eval lax.lax:_top_k_shape_rule lax.lax:_validate_shapes
    lax.lax:broadcast_to_rank lax.lax:dot lax.lax:top_k lax.linalg:_householder_product_shape_rule
    lax.linalg:_lu_jvp_inner lax.linalg:_lu_pivots_to_permutation_shape_rule
    lax.linalg:_svd_jvp_rule lax.linalg:_triangular_solve_jvp_rule_a
    lax.linalg:_triangular_solve_shape_rule lax.linalg:_tridiagonal_shape_rule
    lax.linalg:qr_jvp_rule lax.scaled_dot:_validate_operand_scale
    lax.slicing:_dynamic_slice_shape_rule lax.slicing:_dynamic_update_slice_shape_rule
    lax.slicing:_slice_transpose_fancy lax.slicing:index_in_dim nn.functions:dot_product_attention
    nn.functions:glu nn.initializers:_compute_fans nn.initializers:orthogonal
    numpy.array_creation:_linspace numpy.fft:_fft_core numpy.fft:fftfreq numpy.hijax:_nonzero_impl
    numpy.hijax:_searchsorted_impl numpy.indexing:place numpy.indexing:put
    numpy.lax_numpy:_arange_dynamic numpy.lax_numpy:_argmax numpy.lax_numpy:_argmin
    numpy.lax_numpy:_concatenate_array numpy.lax_numpy:_pad_edge
    numpy.lax_numpy:_pad_symmetric_or_reflect numpy.lax_numpy:_roll_static numpy.lax_numpy:_split
    numpy.lax_numpy:_triu_size numpy.lax_numpy:gradient numpy.lax_numpy:histogram_bin_edges
    numpy.lax_numpy:ix_ numpy.lax_numpy:nonzero numpy.lax_numpy:packbits numpy.lax_numpy:resize
    numpy.lax_numpy:trapezoid numpy.lax_numpy:unwrap numpy.linalg:_cofactor_solve
    numpy.linalg:_lstsq numpy.linalg:_pinv numpy.linalg:_pinv_jvp numpy.linalg:cond numpy.linalg:det
    numpy.linalg:matrix_rank numpy.linalg:slogdet numpy.linalg:vector_norm numpy.polynomial:poly
    numpy.polynomial:polyadd numpy.polynomial:polyval numpy.reductions:_quantile
    numpy.reductions:median numpy.sorting:_lexsort_array numpy.tensor_contractions:vecdot
    numpy.vectorize:_update_dim_sizes random.core:choice scipy.linalg:_fiedler_companion
    scipy.linalg:_hankel scipy.linalg:_lu scipy.linalg:_polar_2d scipy.linalg:_rsf2csf_2d
    scipy.linalg:_toeplitz scipy.linalg:companion scipy.linalg:fiedler_companion
    scipy.linalg:helmert scipy.linalg:hessenberg scipy.signal:_convolve_nd scipy.signal:_fft_helper
    scipy.signal:_fftconvolve_unbatched scipy.signal:_spectral_helper scipy.signal:correlate2d
    scipy.signal:csd scipy.signal:detrend scipy.stats._core:mode scipy.stats.dirichlet:_logpdf
    third_party.scipy.signal_helper:_triage_segments tpu.linalg.qdwh:qdwh util:canonicalize_axis
    """.split()
)
# Calls that fail the check, and so are retraced.
RETRACED = set()


def swept(part, runs):
    found = sweep.Findings(runs)
    for name in sweep.names()[part::PARTS]:
        found.sweep(name)
    assert found.calls > 100
    return found


def unclassified(found):
    known = {None, *compat.HARMLESS, *GUARDS}
    return {site: sorted(users) for site, users in found.sites.items() if site not in known}


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_all_comparisons_are_classified(part):
    found = swept(part, runs=False)
    assert not unclassified(found)
    assert found.retraced.keys() <= RETRACED, found.retraced


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_all_answers_are_those_of_jax_jit(part):
    assert not swept(part, runs=True).faults


def test_the_sweep_notices_a_new_comparison_and_a_wrong_classification(monkeypatch):
    site = "numpy.lax_numpy:packbits"
    monkeypatch.setattr(f"{__name__}.GUARDS", GUARDS - {site})
    found = sweep.Findings(runs=False)
    found.sweep("numpy.packbits")
    assert unclassified(found) == {site: ["numpy.packbits"]}

    monkeypatch.setattr(sites.compat, "HARMLESS", compat.HARMLESS | {"image.scale:_resize"})
    monkeypatch.setattr(resizing, "_is_open", lambda *_: False)  # So JAX's own code compares.
    found = sweep.Findings(runs=True)
    call = "image.resize(x, (8, 3), 'lanczos3')"
    found.examine(call, sweep.function(call))
    assert "at (8, 2)" in found.faults[0]


@pytest.mark.sweep
def test_the_calls_listed_for_comparisons_are_ones_that_jax_takes():
    names = set(sweep.names())
    assert [call for call in sweep.OTHER_CALLS if call.partition("(")[0] not in names] == []
    assert [c for c in sweep.OTHER_CALLS if not sweep.takes_some_sizes(sweep.function(c))] == []
