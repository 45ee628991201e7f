"""The report that `explain()` returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from polyshape.bucketing.policies import Policy
from polyshape.inputs.dim import Dim
from polyshape.ir.package import Package
from polyshape.ir.sizes import BY_POLICY, STRATEGIES, Report
from polyshape.kernels import library
from polyshape.runtime.calling.runner import Runner

_SHOWN = 8
_NO_WORK = (
    "the function was traced for a mesh, with no padding or with no CPU kernels, or else products "
    "and convolutions that they can take are too little of its work"
)


@dataclasses.dataclass(frozen=True)
class DimReport:
    """How one dimension is served.

    Attributes:
        strategy: "padded", "retraced", "baked", "vouched", "exact" or "traced".
        reason: Why; for a fallback, the op or the error that forced it.
        location: The user's line behind the reason, as `file:line`.
        dim: Its limits.
        buckets: Its policy.
    """

    strategy: str
    reason: str
    location: str | None
    dim: Dim
    buckets: Policy


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a function's dimensions are served. It prints well.

    Attributes:
        dims: A report for each dimension.
        variants: The guards of each trace.
        refused: The sizes at which the function itself fails, and how.
        kernel_share: The share of the work that runs at true size, in the CPU kernels, at typical
            sizes. All that XLA does counts against it. Of several traces that use them, the least.
        kernels: The instruction set that they use, or why they do not run.
        left_to_xla: In a heavy function, the ops with the largest shares of the rest, with types.
    """

    name: str
    dims: Mapping[str, DimReport]
    variants: Sequence[Sequence[str]]
    refused: Sequence[str]
    kernel_share: float = 0.0
    kernels: str = ""
    left_to_xla: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"{self.name}:" if self.dims else f"{self.name}: no dynamic dimensions"]
        for name, report in self.dims.items():
            per_size = report.strategy in ("exact", "traced")
            compiles = "one compile per size" if per_size else f"buckets {report.buckets}"
            lines.append(f"  {name}: {report.strategy}, {compiles}; {report.dim!r}")
            lines.append(
                f"    {report.reason}" + (f" ({report.location})" if report.location else "")
            )
        if self.kernel_share:
            share = f"{math.floor(1000 * self.kernel_share) / 10}%"
            lines.append(f"  kernels: {share} of the arithmetic runs at true size ({self.kernels})")
        elif self.left_to_xla or self.kernels not in ("", _NO_WORK):
            lines.append(f"  kernels: not in use, as {self.kernels}")
        lines += [f"    left to XLA: {op}, {share:.1%}" for op, share in self.left_to_xla.items()]
        lines += [f"  traced where {' and '.join(guards)}" for guards in self.variants if guards]
        lines += [f"  refused where {text}" for text in self.refused[:_SHOWN]]
        if len(self.refused) > _SHOWN:
            lines.append(f"  refused in {len(self.refused) - _SHOWN} more cases")
        return "\n".join(lines)


def explain(package: Package, runner: Runner | None = None) -> Explanation:
    """Without a runner, it describes what was saved."""
    policies = runner.plan.policies if runner else package.policies
    why_no_kernels = runner.placement.why_no_kernels if runner else ""
    reports = {}
    for key, dim in package.signature.dims.items():
        found = [variant.reports[key] for variant in package.variants if key in variant.reports]
        found.append(Report("padded", "every op on it has an exact padded form"))
        if policies[key].kind == "exact":
            found.append(BY_POLICY)
        worst = max(found, key=lambda report: STRATEGIES.index(report.strategy))
        reports[key] = DimReport(*worst, dim, policies[key])
    heavy = [
        v for v in package.variants if (v.kernel_share or v.left_to_xla) and not why_no_kernels
    ]
    least = min(heavy, key=lambda v: v.kernel_share or 2, default=None)
    share = least.kernel_share if least else 0.0
    return Explanation(
        package.name,
        reports,
        [[str(guard) for guard in variant.guards] for variant in package.variants],
        [
            f"{' and '.join(str(g.condition) for g in r.guards)}: {r.reason} ({r.location})"
            for r in package.refusals
        ],
        share,
        str(library.instruction_set()) if share else why_no_kernels or _NO_WORK,
        dict(least.left_to_xla if least else ()),
    )
