"""The logger `polyshape`."""

from __future__ import annotations

import logging

import jax

logger = logging.getLogger("polyshape")


def log_compile(name: str, reason: str) -> None:
    loud = jax.config.jax_log_compiles  # type: ignore[attr-defined]
    logger.log(logging.WARNING if loud else logging.INFO, "Compiling %r: %s", name, reason)
