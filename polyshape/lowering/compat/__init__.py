"""Every use of a private JAX name, and every difference between JAX versions.

A private name is reached only through `names.private`, which says what happens if it is gone.
"""

from jax.interpreters.mlir import lower_fun, register_lowering

from polyshape.lowering.compat.arrays import (
    ArrayImpl,
    generator_name,
    key_words,
    putting,
    ref_buffer,
    set_ref_buffer,
    to_default_device,
    to_device,
    varying_alike,
    varying_like,
    weakly_typed,
    with_weak_type,
)
from polyshape.lowering.compat.checkify import Error as CheckifyError
from polyshape.lowering.compat.checkify import (
    error_of,
    exception_structure,
    plain_effect,
    plain_exception,
)
from polyshape.lowering.compat.comparisons import (
    ALGEBRA_OF_SIZES,
    COMPARES_FOR_CALLER,
    HARMLESS,
    PICKS_ELEMENTS,
    REDUCES_ELEMENTS,
)
from polyshape.lowering.compat.executables import (
    COMPILE_EVENT,
    can_run,
    canonical_platform,
    custom_call_targets,
    dispatcher_of,
    initialize_kernels,
    listen_to_durations,
    load_executable,
)
from polyshape.lowering.compat.jaxprs import (
    JAX_ROOT,
    PACKAGE_ROOT,
    forget_library_traces,
    open_jaxpr,
    own_lines,
    plain_jaxpr,
    rebuild_jaxpr,
    register_cache,
    scan_counts,
    user_frames,
)
from polyshape.lowering.compat.lowerings import (
    call_with_sizes,
    dense_ragged_dot,
    geqp3,
    geqrf,
    ir_context,
    ir_type,
    lowered_function,
    lowerings,
    merge_module,
    needs_devices,
    sampler,
)
from polyshape.lowering.compat.names import JAXLIB_VERSION, Feature, MissingName, lacking
from polyshape.lowering.compat.scopes import Scope, size_of
from polyshape.lowering.compat.settings import (
    check_vma,
    current_meshes,
    default_generator,
    guards_transfers,
    is_debugging,
    no_mesh,
    no_persistent_cache_writes,
    short_locations,
    trace_context,
    trace_settings,
    with_meshes,
    with_settings,
    x64_mode,
)
from polyshape.lowering.compat.symbols import (
    COMPARING,
    MEASURING,
    PASSING_ON,
    RESIZE_KERNELS,
    DimExpr,
    cast_index,
    constant_of,
    constraints_of,
    dimension_values,
    homes,
    indexing_strategy,
    resample,
    slice_window,
)
from polyshape.lowering.compat.transformations import (
    allow_everywhere,
    axis_name,
    is_eager,
    is_tracing,
    is_transformed,
    register_linearization,
    top_level,
)
from polyshape.lowering.compat.trees import (
    is_named_tuple,
    map_node_data,
    node_data,
    registered_node,
)
