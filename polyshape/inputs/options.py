"""The options of `ps.export`, `ps.jit` and `ps.load`: one record, passed on whole."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from polyshape.bucketing.policies import Policy, as_policy, checked_int, power_of_two
from polyshape.inputs.dim import Dim
from polyshape.lowering import backend
from polyshape.lowering.dims import Condition, parse_condition
from polyshape.lowering.errors import SpecError, Suggestion

MAX_EXECUTABLES = 512
MAX_CACHE_BYTES = 4 * 2**30


@dataclasses.dataclass(frozen=True)
class Options:
    """Each field is the option of that name. One that a function lacks keeps its value here.

    Attributes:
        dynamic_axes: By path, like `pad_values`.
        platforms: Empty under `ps.jit`, whose programs stay jaxprs.
        donated: The names of the arguments that are.
        jit_options: Those of `jax.jit`, but for the ones that name arguments.
    """

    dynamic_axes: Mapping[str, Any] | None = None
    buckets: Policy | Mapping[str, Policy] = dataclasses.field(default_factory=dict)
    constraints: tuple[Condition, ...] = ()
    strict: bool = False
    trace: str = "auto"
    kernels: bool = True
    donated: frozenset[str] = frozenset()
    jit_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    platforms: tuple[str, ...] = ()
    pad_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    strip_debug: bool = False

    on_miss: str = "compile"
    promote: bool = False
    device: Any = None
    cache_dir: str | os.PathLike[str] | None = None
    max_cache_bytes: int = MAX_CACHE_BYTES
    max_executables: int = MAX_EXECUTABLES
    memory_budget: int | None = None

    @staticmethod
    def read(*, buckets: Any = None, constraints: Any = (), **given: Any) -> Options:
        """The record for options as a user gives them. Raises `SpecError`."""
        made = Options(
            buckets=_read_buckets(buckets), constraints=_conditions(constraints), **given
        )
        _check_choice("trace", made.trace, "auto", "concrete")
        _check_choice("on_miss", made.on_miss, "compile", "error")
        check_flag("kernels", made.kernels)
        check_bytes("max_cache_bytes", made.max_cache_bytes)
        checked_int(made.max_executables, "max_executables", 1)
        if made.memory_budget is not None:
            check_bytes("memory_budget", made.memory_budget)
        if not set(made.platforms) <= set(backend.PLATFORMS):
            raise SpecError(
                f"platforms must be among {', '.join(backend.PLATFORMS)}; got {[*made.platforms]}."
            )
        return made

    @property
    def may_compile(self) -> bool:
        return self.on_miss == "compile"

    @property
    def has_shardings(self) -> bool:
        return not self.jit_options.keys().isdisjoint(("in_shardings", "out_shardings"))

    def left_to_us(self, dims: Iterable[str]) -> frozenset[str]:
        """The dimensions that `buckets` says nothing about."""
        if isinstance(self.buckets, Policy):
            return frozenset()
        return frozenset(dims).difference(self.buckets)

    def check_dimensions(self, dims: Collection[str]) -> None:
        """Refuses buckets and constraints that name a dimension which is not there."""
        check_names("buckets", self.buckets if isinstance(self.buckets, Mapping) else (), dims)
        check_names("A constraint", (n for c in self.constraints for n in sorted(c.names)), dims)

    def policies(
        self, dims: Mapping[str, Dim], saved: Mapping[str, Policy] | None = None
    ) -> tuple[dict[str, Policy], dict[str, Dim]]:
        """Each dimension's policy, and the dimensions with a list's last entry as a default max."""
        policies, limited = {}, dict(dims)
        for name, dim in dims.items():
            given = self.buckets.get(name) if isinstance(self.buckets, Mapping) else self.buckets
            policies[name] = policy = given or (saved or {}).get(name) or power_of_two()
            if policy.last is not None and not dim.bounded:
                if policy.last < dim.low:
                    raise SpecError(
                        f"The buckets {policy} of {name!r} are all below its least size, "
                        f"{dim.low}.",
                        Suggestion("add a larger bucket."),
                    )
                limited[name] = dataclasses.replace(dim, max=policy.last)
        for name, policy in policies.items():
            if policy.per is not None:
                check_names(f"The budget of {name!r}", [policy.per], dims)
                if policies[policy.per].per is not None:
                    raise SpecError(
                        f"The budget of {name!r} must follow a dimension with no budget."
                    )
        if len({len(p.values) for p in policies.values() if p.kind == "joint"}) > 1:
            raise SpecError(
                "A model takes one set of joint buckets; name all its dimensions in it."
            )
        return policies, limited


def _conditions(constraints: Iterable[str] | None) -> tuple[Condition, ...]:
    listed = [constraints] if isinstance(constraints, str) else list(constraints or ())
    if not all(isinstance(text, str) for text in listed):
        raise SpecError(f"constraints must be strings such as 'seq >= 2'; got {listed!r}.")
    return tuple(map(parse_condition, listed))


def _check_choice(name: str, value: Any, first: str, second: str) -> None:
    if value not in (first, second):
        raise SpecError(f"{name} must be {first!r} or {second!r}; got {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise SpecError(f"{name} must be True or False; got {value!r}.")


def check_bytes(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise SpecError(f"{name} must be a number of bytes above 0; got {value!r}.")


def _read_buckets(buckets: Any) -> Policy | dict[str, Policy]:
    if isinstance(buckets, Mapping):
        return {name: as_policy(policy) for name, policy in buckets.items()}
    return {} if buckets is None else as_policy(buckets)


def check_names(option: str, used: Iterable[str], dims: Collection[str]) -> None:
    for name in used:
        if name not in dims:
            raise SpecError(
                f"{option} names the dimension {name!r}, but the dimensions are: "
                f"{', '.join(dims) or 'none'}."
            )
