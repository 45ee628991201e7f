"""`polyshape plan`."""

from __future__ import annotations

import io
import pathlib
from collections.abc import Sequence

from polyshape.bucketing import planning
from polyshape.bucketing.policies import checked_int
from polyshape.cli import files, options, sizelog
from polyshape.cli.options import Flags, command, flag
from polyshape.lowering.errors import SpecError


def _draw(
    path: str, name: str, sizes: Sequence[int], edges: Sequence[int], waste: Sequence[float]
) -> None:
    kind = pathlib.Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf"):
        raise SpecError(f"--plot must end in .png, .svg or .pdf; got {path!r}.")
    figure = options.needing("plot", "matplotlib.figure").Figure((10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    low, high = min(sizes), max(sizes)
    step = -(-(high - low + 1) // 120)
    left.hist(sizes, [edge - 0.5 for edge in range(low, high + step + 1, step)])
    for edge in edges:
        left.axvline(edge + 0.5, color="C3", linewidth=1)
    left.secondary_xaxis("top").set_xticks(
        [e + 0.5 for e in edges], [*map(str, edges)], rotation=90
    )
    left.set_xlabel(name, parse_math=False)
    left.set(ylabel="calls", title="Sizes and bucket edges")
    right.plot(range(1, len(waste) + 1), [100 * w for w in waste], marker=".")
    right.plot(len(edges), 100 * waste[len(edges) - 1], "o", color="C3")
    right.set(xlabel="compiles", ylabel="padding, %", title="Waste", ylim=(0, None))
    right.locator_params("x", integer=True)
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    files.write(path, image.getvalue())


@command(
    "plan",
    "LOG",
    flag("integer", "count", "How many buckets.", 8),
    flag("string", "column", "The column or key with the sizes, by name or from 1."),
    flag("string", "plot", "Draw the histogram and the waste into a .png, .svg or .pdf."),
)
def plan_command(f: Flags, log: str) -> None:
    """Finds the best buckets for a log of sizes. `-` is standard input."""
    count = checked_int(f.count, "--count", 1)
    name, sizes = sizelog.read(files.read_bytes(log), f.column)
    plans = planning.plans(sizes, max(min(2 * count, 64), count))
    real = sum(sizes)
    waste = [1 - real / cost for _, cost in plans]
    edges = plans[:count][-1][0].values
    print(f"{len(sizes)} sizes from {min(sizes)} to {max(sizes)}, in column {name!r}")
    print(f"buckets: {list(edges)}\npadding: {waste[len(edges) - 1]:.1%}\n\ncompiles  padding")
    for i, share in enumerate(waste, 1):
        print(f"{i:8}  {share:7.1%}")
    if f.plot:
        _draw(f.plot, "size" if name.isdigit() else name, sizes, edges, waste)
