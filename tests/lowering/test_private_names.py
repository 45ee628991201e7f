"""Every private name of JAX that polyshape uses, and what happens when one moves."""

import json
import re
import runpy
import warnings

import jax
import pytest

from polyshape.lowering.compat import names
from tests.harness import ROOT, run_python

PLACES = """
    array:ArrayImpl checkify:DivisionByZeroError checkify:ErrorEffect checkify:FailedCheckError
    checkify:NaNError checkify:OOBError checkify:next_code config:_check_vma
    config:config._value_holders config:disable_jit config:hlo_source_file_canonicalization_regex
    config:persistent_cache_min_compile_time_secs config:trace_context config:trace_context_names
    config:traceback_in_locations_limit core:auto_insert_reshard core:canonicalize_slice
    core:concrete_or_error core:dimension_as_value core:no_axis_name core:top_axis_env
    core:trace_ctx core:trace_state_clean dispatch:BACKEND_COMPILE_EVENT
    dispatch:prim_requires_devices_during_lowering.add effects:control_flow_allowed_effects.add_type
    effects:custom_derivatives_allowed_effects.add_type effects:remat_allowed_effects.add_type
    export.shape_poly:BoundsPrecision.BEST export.shape_poly:ShapeConstraints
    export.shape_poly:SymbolicScope export.shape_poly:_DimExpr._from_var
    export.shape_poly:_DimExpr._to_constant export.shape_poly:_DimTerm.from_operation
    export.shape_poly:_ensure_poly image.scale:_kernels image.scale:_resize
    image.scale:_scale_and_translate interpreters.ad:JVPTrace interpreters.ad:LinearizeTrace
    interpreters.ad:linearize_on_zero_tangents interpreters.ad:primitive_linearizations
    interpreters.batching:BatchTrace interpreters.mlir:_lowerings
    interpreters.mlir:_platform_specific_lowerings interpreters.mlir:aval_to_ir_type
    interpreters.mlir:custom_call interpreters.mlir:eval_dynamic_shape
    interpreters.mlir:eval_dynamic_shape_as_tensor interpreters.mlir:make_ir_context
    interpreters.mlir:merge_mlir_modules interpreters.partial_eval:trace_to_jaxpr
    interpreters.pxla:UnloadedMeshExecutable interpreters.pxla:batched_device_put
    jax.core:ShapedArray.str_short jax.core:Tracer.shape jax.core:Tracer.size jax.numpy:array_equal
    jax.numpy:array_equiv jax.numpy:corrcoef jax.numpy:cov jax.tree_util:PyTreeDef.__getstate__
    jaxlib.xla_client:DeviceList jaxlib.xla_client:custom_call_targets
    lax.control_flow.loops:associative_scan lax.control_flow.loops:scan
    lax.control_flow.loops:while_loop lax.convolution:operator lax.lax:_clamp_and_cast_index
    lax.lax:_convert_element_type lax.lax:_ragged_dot_general_impl lax.lax:_reduce_jvp
    lax.lax:ragged_dot_general lax.linalg:geqp3 lax.linalg:geqrf lax.linalg:initialize_lapack
    lax.utils:int_dtype_for_dim lax.utils:int_dtype_for_shape literals:TypedNdArray
    mesh:get_concrete_mesh monitoring:get_event_duration_listeners nn.functions:_get_window_mask
    numpy.einsum:_poly_einsum_handlers numpy.einsum:opt_einsum numpy.fft:operator
    numpy.indexing:IndexingStrategy numpy.indexing:_normalize_index numpy.indexing:_parse_indices
    numpy.indexing:rewriting_take numpy.lax_numpy:_arange numpy.lax_numpy:_conv
    numpy.lax_numpy:_interp numpy.lax_numpy:_pad_wrap numpy.lax_numpy:_split
    numpy.lax_numpy:compress numpy.lax_numpy:diag_indices numpy.lax_numpy:digitize
    numpy.lax_numpy:histogram numpy.lax_numpy:nonzero numpy.lax_numpy:repeat numpy.lax_numpy:roll
    numpy.lax_numpy:searchsorted numpy.polynomial:polyfit numpy.setops:_unique
    numpy.setops:_unique_sorted_mask numpy.setops:operator numpy.setops:unique
    random.core:_gamma_impl_local random.core:_poisson_impl_local random.core:_shuffle
    sharding_impls:_internal_use_concrete_mesh source_info_util:_source_info_context
    source_info_util:user_frames util:register_cache xla_bridge:canonicalize_platform
""".split()
# Some supported JAX lacks these, and has no need of them.
NOT_IN_ALL = {
    "checkify:next_code",
    "lax.lax:_clamp_and_cast_index",
    "interpreters.ad:linearize_on_zero_tangents",
    "random.core:_poisson_impl_local",
}


def test_these_are_all_and_this_jax_has_them():
    assert sorted(names.looked_up) == PLACES
    assert {place for place, found in names.looked_up.items() if not found} <= NOT_IN_ALL


def test_no_private_module_is_imported():
    for path in (ROOT / "polyshape").rglob("*.py"):
        assert not re.search(r"(from|import) jax(lib)?(\.| import )_", path.read_text()), path


def errors_without(folder, groups):
    """Loads, jits, differentiates and exports. A wrong answer or an unclear error fails."""
    printed = run_python("-m", "tests.lowering.moved_names", folder, *map(",".join, groups))
    return [*map(json.loads, printed.splitlines())]


@pytest.mark.long
def test_with_every_name_gone_the_answers_are_right(tmp_path):
    assert errors_without(tmp_path, [PLACES]) == [{}]


@pytest.mark.large
@pytest.mark.parametrize("part", range(4))
def test_with_each_name_gone_the_answers_are_right(tmp_path, part):
    groups = [[place] for place in PLACES[part::4]]
    assert errors_without(tmp_path, groups) == [{}] * len(groups)


@pytest.mark.long
def test_guards_that_know_a_function_by_name_fail_safe(tmp_path):
    groups = [["jax.numpy:array_equal"], ["jax.numpy:array_equiv"], ["numpy.lax_numpy:_interp"]]
    assert errors_without(tmp_path, groups) == [{}] * len(groups)


@pytest.mark.parametrize(("version", "count"), [((0, 10, 2), 0), ((0, 99, 0), 1)])
def test_an_untested_jax_warns_once(monkeypatch, version, count):
    monkeypatch.setattr(jax, "__version_info__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runpy.run_path(names.__file__)
    assert ["is tested with JAX" in str(w.message) for w in caught] == [True] * count
