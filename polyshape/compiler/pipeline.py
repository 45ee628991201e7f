"""The passes that turn a trace into a variant, in order.

A pass takes the job and the variant so far, and returns a new variant. If it fails for an expected
reason, `fallbacks.py` changes the job, and the passes start again.

With the environment variable POLYSHAPE_DUMP set to a folder, the trace is written there, and then
the programs after each pass.
"""

from __future__ import annotations

import itertools
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from polyshape.bucketing.site import Unpaddable
from polyshape.compiler import fallbacks
from polyshape.compiler.batching import batch, slots
from polyshape.compiler.callbacks import refuse_callbacks
from polyshape.compiler.grouping import group, pack
from polyshape.compiler.growth import grow
from polyshape.compiler.job import CannotLower, Job, NotSymbolic
from polyshape.compiler.joining import join
from polyshape.compiler.masking import body_of, mask, outline
from polyshape.compiler.modules import lower
from polyshape.ir.module import Module
from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.lifted import read_module

Pass: TypeAlias = Callable[[Job, Variant], Variant]

EXPORT: Sequence[Pass] = (refuse_callbacks, group, pack, mask, grow, batch, join, slots, lower)
# For a backward program, which only ever gets plain calls and plain weights.
PLAIN_EXPORT: Sequence[Pass] = (refuse_callbacks, group, mask, lower)
JIT: Sequence[Pass] = (group, pack, mask)

_dump_numbers = itertools.count()


def run(job: Job, passes: Sequence[Pass]) -> Variant:
    """Raises `CannotLower` or `NeedsEachSize` if no fallback is left but another trace."""
    while True:
        try:
            variant = outline(job)
            _dump(job, "trace", variant)
            for step in passes:
                variant = step(job, variant)
                _dump(job, step.__name__, variant)
            return variant
        except CannotLower:
            raise
        except Unpaddable as error:
            job = fallbacks.without_padding(job, error)
        except NotSymbolic as error:
            job = fallbacks.without_symbols(job, error)


def _dump(job: Job, stage: str, variant: Variant) -> None:
    folder = os.environ.get("POLYSHAPE_DUMP")
    if not folder:
        return
    sections = {
        f"{kind} {i}" if kind == "padded" else kind: _text(job, program)
        for kind, programs in variant.programs.items()
        for i, program in enumerate(programs)
    }
    if not sections and variant.kernel_share:
        sections["schedule"] = str(job.schedule)
    lines = [f"// where {guard}" for guard in variant.guards]
    lines += [f"// {k}\n{text}" for k, text in (sections or {"trace": job.trace.jaxpr}).items()]
    name = re.sub(r"\W", "_", job.name, flags=re.ASCII)[:64]
    path = pathlib.Path(folder, f"{os.getpid()}-{next(_dump_numbers):04}-{name}-{stage}.txt")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines), "utf-8", "backslashreplace")
    except OSError as error:
        raise SpecError(
            f"Cannot write to POLYSHAPE_DUMP: {error}.",
            Suggestion("name a folder that this process may write to, or unset the variable."),
        ) from None


def _text(job: Job, program: Program) -> str:
    if isinstance(program.body, Module):
        return str(read_module(program.body.data))
    if not job.options.platforms:
        return str(body_of(program).static_jaxpr())
    try:
        return str(body_of(program).symbolic.jaxpr())
    except (NotSymbolic, Unpaddable) as error:  # The pass `lower` will meet it too.
        return f"// It cannot be traced: {str(error)!r}"
