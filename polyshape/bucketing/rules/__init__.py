"""Mask rules, one file per family of primitives. Importing this package registers them."""

from polyshape.bucketing.rules import (
    attention,
    callbacks,
    computed,
    control,
    convolution,
    decompositions,
    elementwise,
    fourier,
    indexing,
    linalg,
    ordering,
    pooling,
    random,
    reductions,
    reshape,
    sharded,
    slicing,
)
from polyshape.bucketing.rules.fallbacks import FALLBACKS
