"""Descriptions of common GPUs, from which XLA makes devices that can only be compiled for.

The figures are NVIDIA's, from its data sheets and its table of compute capabilities.
"""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

from jax.experimental import topologies

from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Device


class Architecture(NamedTuple):
    """A compute capability, and what each of its multiprocessors has."""

    major: int
    minor: int
    threads: int
    float_units: int
    shared_kib: int
    shared_kib_of_a_block: int


class Card(NamedTuple):
    """A GPU. Its gigabytes are taken as 10^9 bytes, which is about what the driver leaves."""

    architecture: Architecture
    multiprocessors: int
    gigahertz: float
    gigabytes: int
    gigabytes_a_second: int
    cache_mib: int

    @property
    def bytes(self) -> int:
        return self.gigabytes * 10**9


_TURING = Architecture(7, 5, 1024, 64, 64, 64)
_AMPERE = Architecture(8, 0, 2048, 64, 164, 163)
_SMALL_AMPERE = Architecture(8, 6, 1536, 128, 100, 99)
_ADA = Architecture(8, 9, 1536, 128, 100, 99)
_HOPPER = Architecture(9, 0, 2048, 128, 228, 227)
_BLACKWELL = Architecture(10, 0, 2048, 128, 228, 227)

CARDS = {
    "t4": Card(_TURING, 40, 1.59, 16, 320, 4),
    "a10": Card(_SMALL_AMPERE, 72, 1.695, 24, 600, 6),
    "a100-40gb": Card(_AMPERE, 108, 1.41, 40, 1555, 40),
    "a100-80gb": Card(_AMPERE, 108, 1.41, 80, 2039, 40),
    "l4": Card(_ADA, 58, 2.04, 24, 300, 48),
    "l40s": Card(_ADA, 142, 2.52, 48, 864, 96),
    "rtx4090": Card(_ADA, 128, 2.52, 24, 1008, 72),
    "h100": Card(_HOPPER, 132, 1.98, 80, 3350, 50),
    "h200": Card(_HOPPER, 132, 1.98, 141, 4800, 50),
    "b200": Card(_BLACKWELL, 148, 1.965, 180, 7700, 126),
}


def description(name: str) -> str:
    """XLA's `GpuTargetConfigProto`, as text. The cuDNN is the oldest that JAX takes for CUDA 13."""
    card = CARDS[name]
    each = card.architecture
    features = "ACCELERATED_FEATURES" if each.major >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {name.upper()}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{
            major: {each.major} minor: {each.minor} feature_extension: {features}
          }}
          dnn_version: "9.12.0"
          core_count: {card.multiprocessors}
          clock_rate_ghz: {card.gigahertz}
          device_memory_size: {card.bytes}
          memory_bandwidth: {card.gigabytes_a_second * 10**9}
          l2_cache_size: {card.cache_mib << 20}
          fpus_per_core: {each.float_units}
          threads_per_core_limit: {each.threads}
          shared_memory_per_core: {each.shared_kib << 10}
          shared_memory_per_block_optin: {each.shared_kib_of_a_block << 10}
          shared_memory_per_block: {48 << 10}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """


@functools.cache
def devices(name: str, count: int = 1) -> list[Device]:
    """So many of a card, in one machine."""
    try:
        topology = topologies.get_topology_desc(
            name, "cuda", target_config=description(name), topology=f"1x1x{count}"
        )
    except NotImplementedError:
        raise _no_plugin(name) from None
    return list(topology.devices)


def _no_plugin(name: str) -> SpecError:
    start = Suggestion("set JAX_PLATFORMS=cpu, so that it does not look for a GPU's libraries.")
    if any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return SpecError(f"To compile for {name!r}, JAX's CUDA plugin has to start.", start)
    return SpecError(
        f"To compile for {name!r}, JAX needs its CUDA plugin, which exists for Linux only.",
        Suggestion(f"install polyshape with its extra [cuda-compile], and {start.text}"),
    )
