"""Refinement rules, one file per family of ops. Importing this package registers them."""

from polyshape.lowering.rules import (
    attention,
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
