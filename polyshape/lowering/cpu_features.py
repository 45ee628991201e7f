"""What an executable needs of a CPU: the instructions that code generation may choose."""

from __future__ import annotations

import contextlib
import functools
import pathlib
import platform
import re

import numpy as np

# Linux lists far more for x86 than instructions: `hypervisor`, or `ibrs` after a microcode update.
_X86_INSTRUCTIONS = re.compile(
    r"(avx|amx|apx|sse|ssse|fma|bmi|3dnow).*|mmx|cmov|cx8|cx16|pni|f16c|abm|popcnt|movbe|adx|gfni"
    r"|xop|tbm|lahf_lm|misalignsse|v?pclmulqdq"
)
# For other CPUs it lists little else.
_NO_INSTRUCTIONS = {"evtstrm", "cpuid", "ssbs", "sb", "dit", "rng", "dcpop", "dcpodp", "ecv"}


@functools.cache
def flags() -> tuple[str, ...]:
    with contextlib.suppress(OSError):
        info = pathlib.Path("/proc/cpuinfo").read_text()
        if line := re.search(r"^(?:flags|Features)\s*:(.*)", info, re.MULTILINE):
            return tuple(sorted(line[1].split()))
    return tuple(sorted(np.show_config("dicts")["SIMD Extensions"].get("found", ())))  # type: ignore[typeddict-item]


def described(features: str) -> str:
    return f"{platform.system()} {platform.machine()}, CPU features {features}"


def description() -> str:
    """Equal for two machines if each can run the other's executables."""
    found = flags()
    if "sse2" in found:
        return described(" ".join(filter(_X86_INSTRUCTIONS.fullmatch, found)))
    return described(" ".join(flag for flag in found if flag not in _NO_INSTRUCTIONS))
