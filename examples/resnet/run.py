"""ResNet-18 over free batch, height and width: `python -m examples.resnet.run`."""

from __future__ import annotations

import sys

import numpy as np

import polyshape as ps
from examples.resnet import model

SHAPES = [(1, 224, 224), (1, 199, 211), (1, 193, 222), (2, 97, 128), (2, 128, 101), (3, 33, 40)]


def main() -> int:
    exported = ps.export(
        model.classify,
        np.zeros((1, 224, 224, 3), np.float32),
        dynamic_axes={"images": "batch, height, width, 3"},
        params=model.load_params(),
        buckets={"height": ps.buckets.linear(32), "width": ps.buckets.linear(32)},
        strict=True,
    )
    print(exported.explain())
    sizes = [{"batch": b, "height": h, "width": w} for b, h, w in SHAPES]
    report = ps.compare(exported, model.classify, sizes, tolerance=1e-5)
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
