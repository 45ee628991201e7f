"""The pass `lower`: from jaxprs to StableHLO that can be saved.

Every module is lifted and refined once here, so that a failure shows at export, not in service.
"""

from __future__ import annotations

import dataclasses
import re
import warnings

import jax

from polyshape.bucketing.site import Unpaddable
from polyshape.compiler.job import CannotLower, Job, NotSymbolic, symbolic_limits
from polyshape.compiler.masking import Symbolic, body_of
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.ir.module import Module
from polyshape.ir.package import Package
from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.ir.wording import in_users_words
from polyshape.logs import logger
from polyshape.lowering import compat, fourier, portable
from polyshape.lowering.errors import RefinementError, ShapeError
from polyshape.lowering.lifted import PastInt32
from polyshape.lowering.rules.offers import KERNEL, OFFER


def _export(source: Symbolic, platforms: tuple[str, ...]) -> jax.export.Exported:
    def exported(targets: list[str]) -> jax.export.Exported:
        allowed = [*map(jax.export.DisabledSafetyCheck.custom_call, targets)]
        export = jax.export.export(source.jitted, platforms=platforms, disabled_checks=allowed)
        return export(*source.inputs)

    try:
        return exported([OFFER, fourier.TARGET])
    except ValueError as error:
        # JAX vouches only for its own kernels. A user's are the user's to keep compatible.
        targets = re.findall(r'custom_call @(?:"([^"]*)"|([\w.$-]+))', str(error))
        if "compatibility guarantees" not in str(error) or not targets:
            raise
    return exported([OFFER, fourier.TARGET, *(a or b for a, b in targets)])


def _unstable(exported: jax.export.Exported) -> frozenset[str]:
    """The targets that `jax.export` would have refused, other than our own."""
    targets = (check.is_custom_call() for check in exported.disabled_safety_checks)
    return frozenset(t for t in targets if t and t not in (OFFER, fourier.TARGET, KERNEL))


def warn_of_unstable_calls(package: Package) -> None:
    if targets := sorted({target for module in package.modules() for target in module.unstable}):
        warnings.warn(
            f"{package.name!r} has custom calls with no promise of stability, which jax.export "
            f"would refuse: {', '.join(map(repr, targets))}. A saved file runs only where these "
            "targets are registered and still take the same arguments.",
            stacklevel=4,
        )


def lower_program(job: Job, program: Program) -> Program:
    """The program with a `Module` as its body. It raises `NotSymbolic` or `Unpaddable`."""
    source, layout = body_of(program).symbolic, program.layout
    with symbolic_limits(job.trace), resumed(job.trace), compat.short_locations():
        exported = _export(source, job.options.platforms)
    module = Module(
        portable.oldest(bytes(exported.mlir_module_serialized)),
        job.options.platforms,
        layout,
        source.ranges,
        program.baked,
        dims_argument=bool(source.ranges),
        devices=exported.nr_devices,
        unstable=_unstable(exported),
    )
    # A variable that the trace does not have counts the lanes.
    capacities = dict.fromkeys(source.ranges, 2) | job.capacities(
        job.padded if layout.padded else ()
    )
    try:
        with in_users_words(job.trace.variables):
            module = module.with_custom_calls()
            for platform in job.options.platforms:
                module.lifted(platform).refine({**capacities, **program.baked})
    except RefinementError as error:
        raise NotSymbolic(error) from error
    except PastInt32:  # Smaller sizes may well fit.
        pass
    except ShapeError as error:
        raise NotSymbolic(RefinementError(error.reason, location=error.location)) from error
    return dataclasses.replace(program, body=module)


def lower(job: Job, variant: Variant) -> Variant:
    """Lowers each program. Given the padded ones, the variant can go without any other."""
    for kind, programs in variant.programs.items():
        try:
            variant = variant.with_programs(kind, *(lower_program(job, p) for p in programs))
        except (NotSymbolic, Unpaddable) as error:
            if kind == "padded" or (kind == "exact" and isinstance(error, Unpaddable)):
                raise
            if kind == "exact" and "padded" not in variant.programs:
                assert isinstance(error, NotSymbolic)
                cause = job.failure or error
                places = (cause.location, *(report.location for report in job.fallbacks.values()))
                location = next(filter(None, places), None)
                raise CannotLower(cause.error, location, cause.fix) from None
            logger.info("There is no %s program: %r", kind, str(error))
            variant = variant.with_programs(kind)
            if kind == "exact":
                variant = dataclasses.replace(variant, why_no_exact=str(error))
    return variant
