"""The logger `polyshape`."""

from __future__ import annotations

import logging

import jax
import tqdm

logger = logging.getLogger("polyshape")


def log_compile(name: str, reason: str) -> None:
    loud = jax.config.jax_log_compiles  # type: ignore[attr-defined]
    logger.log(logging.WARNING if loud else logging.INFO, "Compiling %r: %s", name, reason)


class ProgressBar(tqdm.tqdm):  # type: ignore[type-arg]
    """tqdm's, without the thread that it would leave running in the user's process."""

    monitor_interval = 0
