"""Back ends, compiles and executables."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.lowering.compat.names import missing, private
from polyshape.lowering.types import Device


@functools.cache
def _lower_a_lapack_call() -> None:
    matrix = jax.ShapeDtypeStruct((2, 2), np.float32)
    jax.jit(jax.lax.linalg.cholesky).trace(matrix).lower(lowering_platforms=("cpu",))


def _public_platform(name: str) -> str:
    return str(jax.export.default_export_platform()) if name == "gpu" else name


# The targets that are registered for a platform, or None if JAX cannot be asked.
custom_call_targets: Callable[[str], Any] = private(
    "jaxlib.xla_client:custom_call_targets", otherwise=lambda _: None
)
canonical_platform: Callable[[str], str] = private(
    "xla_bridge:canonicalize_platform", otherwise=_public_platform
)
# A module that calls LAPACK crashes the process unless this ran first.
initialize_kernels: Callable[[], None] = private(
    "lax.linalg:initialize_lapack", otherwise=_lower_a_lapack_call
)
COMPILE_EVENT: str = private(
    "dispatch:BACKEND_COMPILE_EVENT", otherwise="/jax/core/compile/backend_compile_duration"
)
_DeviceList = private("jaxlib.xla_client:DeviceList")
_UnloadedMeshExecutable = private("interpreters.pxla:UnloadedMeshExecutable")
_registered: list[Callable[..., None]] = []
_listeners = private("monitoring:get_event_duration_listeners", otherwise=lambda: _registered)
_listening = threading.Lock()


def can_run(device: Device) -> bool:
    """False for one from `jax.experimental.topologies`."""
    return getattr(device.client, "runtime_type", None) != "compile_only_runtime"


def listen_to_durations(listener: Callable[..., None]) -> None:
    """Registers with `jax.monitoring`, also after a user has cleared its listeners."""
    if listener not in _listeners():
        with _listening:
            if listener not in _listeners():
                jax.monitoring.register_event_duration_secs_listener(listener)
                if listener not in _registered:
                    _registered.append(listener)


def load_executable(
    data: bytes,
    devices: Sequence[Device],
    arguments: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    committed: bool,
) -> jax.stages.Compiled:
    """A serialised executable, without the pickle that `jax.experimental` wraps it in.

    `arguments` and `results` are `jax.ShapeDtypeStruct`s with shardings.
    """
    try:
        return _load_executable(data, devices, arguments, results, committed)
    except (TypeError, AttributeError) as error:  # A constructor takes other arguments.
        raise missing(f"the way to load an executable ({error})") from error


def _load_executable(
    data: bytes,
    devices: Sequence[Device],
    arguments: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
    committed: bool,
) -> jax.stages.Compiled:
    initialize_kernels()
    client, listed = devices[0].client, _DeviceList(tuple(devices))
    inputs, outputs = (
        [jax.core.ShapedArray(s.shape, s.dtype, weak_type=s.weak_type) for s in structs]
        for structs in (arguments, results)
    )
    unloaded = _UnloadedMeshExecutable(
        xla_executable=client.deserialize_executable(data, listed, None),
        device_list=listed,
        backend=client,
        input_avals=inputs,
        input_shardings=[s.sharding for s in arguments],
        output_avals=outputs,
        output_shardings=[s.sharding for s in results],
        committed=committed,
        name="polyshape",
        unordered_effects=[],
        ordered_effects=[],
        keepalive=[],
        host_callbacks=[],
        kept_var_idx=set(range(len(inputs))),
        mut=None,
        xla_in_layouts=[None] * len(inputs),
        dispatch_in_layouts=[None] * len(inputs),
        xla_out_layouts=[None] * len(outputs),
        all_args_info=None,
        pgle_profiler=None,
    )
    info = tuple(jax.stages.ArgInfo(aval, False) for aval in inputs), {}  # type: ignore[var-annotated]
    tree = jax.tree.structure([0] * len(outputs))
    return jax.stages.Compiled(unloaded.load(), [], info, tree)


def dispatcher_of(compiled: Any) -> Callable[..., Any]:
    """What calling a `jax.stages.Compiled` ends up in, without the Python on the way."""
    create = getattr(getattr(compiled, "_executable", None), "create_cpp_call", None)
    call: Callable[..., Any] | None = None
    if create is not None and hasattr(compiled, "_params"):
        call = create(compiled._params)
    return call or compiled
