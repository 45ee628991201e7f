"""JAX's options, and the meshes of the context."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from polyshape.lowering.compat.names import Feature, has, private
from polyshape.lowering.compat.transformations import top_level
from polyshape.lowering.types import Mesh


class _PublicOption:
    """An option by way of `jax.config`, which is slower and sets it for all threads."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def value(self) -> Any:
        return getattr(jax.config, self._name, None)

    @contextlib.contextmanager
    def __call__(self, value: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if hasattr(jax.config, self._name):
                stack.callback(jax.config.update, self._name, self.value)
                jax.config.update(self._name, value)
            yield


def _option(name: str) -> Any:
    return private(f"config:{name}", otherwise=_PublicOption(f"jax_{name}"))


def _public_mesh() -> Mesh:
    with top_level():
        return jax.sharding.get_mesh()


# Hashable snapshot of the settings that change a trace, such as x64 mode.
trace_context: Callable[[], Any] = private(
    "config:trace_context", otherwise=tuple, needed_for=Feature.PADDED_JIT
)
x64_mode: Any = jax.enable_x64
default_generator: Any = jax.default_prng_impl
_debug_nans: Any = jax.debug_nans
_debug_infs: Any = jax.debug_infs
_disable_jit = _option("disable_jit")
_hlo_source_file_canonicalization_regex = _option("hlo_source_file_canonicalization_regex")
_traceback_in_locations_limit = _option("traceback_in_locations_limit")
_persistent_cache_min_compile_time_secs = _option("persistent_cache_min_compile_time_secs")
check_vma = _option("_check_vma")
_PUBLIC = {x.name: x for x in vars(jax).values() if type(x) is type(x64_mode)}
_options = private("config:config._value_holders", otherwise=_PUBLIC, needed_for=Feature.PADDED_JIT)
_trace_context_names = private(
    "config:trace_context_names", otherwise=_PUBLIC.keys, needed_for=Feature.PADDED_JIT
)
_concrete_mesh = private("mesh:get_concrete_mesh", otherwise=_public_mesh)
_USE_MESH = "sharding_impls:_internal_use_concrete_mesh"
_use_concrete_mesh = private(_USE_MESH)
_NO_MESHES = jax.sharding.AbstractMesh((), ()), jax.sharding.Mesh(np.empty((), object), ())


@contextlib.contextmanager
def short_locations() -> Iterator[None]:
    """Lowers with one user frame per op, and with no directories in file names."""
    with (
        _hlo_source_file_canonicalization_regex(r".*[/\\]"),
        _traceback_in_locations_limit(1),
    ):
        yield


def is_debugging() -> bool:
    """Whether JAX is set to run op by op, or to stop at a NaN or an infinity."""
    return bool(_disable_jit.value or _debug_nans.value or _debug_infs.value)


def guards_transfers() -> bool:
    """Whether `jax.transfer_guard` restricts moving arrays to or from the host."""
    to_device: Any = jax.transfer_guard_host_to_device
    to_host: Any = jax.transfer_guard_device_to_host
    return not {to_device.value, to_host.value} <= {None, "allow"}


def trace_settings() -> dict[Any, Any]:
    """The value of each of JAX's options that can change what a trace computes."""
    names = {*_trace_context_names(), "jax_default_prng_impl"}
    names -= {"jax_default_device", "jax_disable_jit"}
    return {_options[n]: _options[n].value for n in names & _options.keys() if n.startswith("jax_")}


@contextlib.contextmanager
def with_settings(settings: Mapping[Any, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for option, value in settings.items():
            if option.value != value:
                stack.enter_context(option(value))
        yield


def no_persistent_cache_writes() -> contextlib.AbstractContextManager[object]:
    """Keeps what this thread compiles out of JAX's persistent cache."""
    return _persistent_cache_min_compile_time_secs(float("inf"))  # type: ignore[no-any-return]


def current_meshes() -> tuple[Mesh, Mesh]:
    """The abstract and the concrete mesh of the context, also under a transformation."""
    return jax.sharding.get_abstract_mesh(), _concrete_mesh()


@contextlib.contextmanager
def with_meshes(abstract: Mesh, concrete: Mesh) -> Iterator[None]:
    """Unlike `jax.set_mesh`, it may be used under a transformation."""
    can_skip = not has(_USE_MESH) and concrete == _concrete_mesh()
    with (
        jax.sharding.use_abstract_mesh(_NO_MESHES[0]),  # The present one may have another size.
        jax.sharding.use_abstract_mesh(abstract),
        contextlib.nullcontext() if can_skip else _use_concrete_mesh(concrete),
    ):
        yield


def no_mesh() -> contextlib.AbstractContextManager[None]:
    """Suspends `jax.set_mesh`."""
    return with_meshes(*_NO_MESHES)
