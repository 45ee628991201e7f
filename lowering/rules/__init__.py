"""Refinement rules, one file per family of ops. Importing this package registers them."""

from polyshape.lowering.rules import (
    calls,
    collectives,
    custom_calls,
    dynamic,
    elementwise,
    gather,
    layout,
    offers,
    static,
    windows,
)
from polyshape.lowering.rules.static import unknown_op

__all__ = [
    "calls",
    "collectives",
    "custom_calls",
    "dynamic",
    "elementwise",
    "gather",
    "layout",
    "offers",
    "static",
    "unknown_op",
    "windows",
]
