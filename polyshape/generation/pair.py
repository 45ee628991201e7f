"""Checks that `prefill` and `decode` fit each other, and that `decode` can be batched."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from polyshape.frontend.search import typical
from polyshape.inputs.matching import check_type
from polyshape.inputs.trees import Node, Path, label
from polyshape.ir.package import Package
from polyshape.ir.steps import is_logits_and_state, is_step, state_positions
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import names
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.runtime.batching.steps import AtLimit, OtherForm, Shapes, Steps, has_slots
from polyshape.runtime.method import Method

_SAME_STATE = Suggestion("have prefill and decode return the state in the form that decode takes.")


def check(prefill: Method, decode: Method, name: str = "decode") -> None:
    """All that the types tell, whatever the sizes. One step that is both goes by another `name`."""
    first, step = prefill.package, decode.package
    if prefill.weights.traced or decode.weights.traced:
        raise SpecError("A generator's models must hold their weights, not tracers.")
    if step.partition or first.partition:
        raise SpecError(
            "A generator runs on one device, but a model is sharded.",
            Suggestion("export both without shardings."),
        )
    if first.x64 != step.x64 or prefill.runner.placement.devices != decode.runner.placement.devices:
        raise SpecError(
            "prefill and decode differ in their device or in JAX's x64 mode.",
            Suggestion("export and load both in the same way."),
        )
    for role, package in (name, step), ("prefill", first):
        for variant in package.variants:
            _check_result(role, variant, step)
    _check_batched(step, name)


def _state_of(step: Package) -> Node:
    """What `decode` takes after the token."""
    (token, *_), *state = step.signature.arrays or [("",)]
    others = (n for key, n in zip(step.call.keys, step.call.children, strict=True) if key != token)
    if state:
        return step.call.children[step.call.keys.index(state[0][0])]
    return next((node for node in others if node.kind != "static"), Node("none"))


def _check_result(role: str, variant: Variant, step: Package) -> None:
    if not is_logits_and_state(variant.result):
        raise SpecError(f"{role} must return a pair, (logits, state), whose first is one array.")
    logits, state = variant.outputs[0], variant.result.root.children[1]
    if not logits.shape or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise SpecError(f"{role} must return float logits of shape (1, vocabulary); got {logits}.")
    taken = _state_of(step)
    for path in sorted(set(state.array_paths()) ^ set(taken.array_paths()), key=str):
        has = "has" if path in state.array_paths() else "lacks"
        raise SpecError(
            f"The state that {role} returns {has} the array {_name(path)}, unlike the one that "
            "decode(token, state) takes.",
            _SAME_STATE,
        )
    if role == "decode" and not is_step(step.signature, variant.result):
        raise SpecError(
            "decode must take an integer token of shape (1, 1), and then the state.",
            Suggestion("export it with these two as positional arguments, and weights as params=."),
        )
    if names(*(size for spec in variant.outputs for size in spec.shape)) & variant.computed.keys():
        raise SpecError(
            f"A result of {role} has a size that depends on data.",
            Suggestion("keep the array whole, with a count or a mask beside it."),
        )
    expected = _settings(taken)
    for path, found in _settings(state).items():
        if expected.get(path, found) != found:
            raise SpecError(
                f"The static data of {_name(path)} is {found} as {role} returns it, but decode "
                f"was exported with {expected[path]}.",
                Suggestion("make what changes an array."),
            )
    positions = state_positions(step.signature, variant.result)
    arrays = list(zip(step.signature.arrays.items(), step.weak_matters, strict=True))[1:]
    for ((path, spec), matters), i in zip(arrays, positions, strict=True):
        try:
            check_type(path, spec, variant.outputs[i], matters)
        except ShapeError as error:
            raise _misfit(role, error) from None


def _name(path: Path) -> str:
    return label(("state", *path))


def _settings(state: Node) -> dict[Path, str]:
    return {p: node.fingerprint for p, node in state.walk() if node.kind in ("static", "object")}


def _misfit(role: str, error: ShapeError) -> SpecError:
    reason = f"decode does not take the state that {role} returns. {error.reason}"
    if isinstance(error, AtLimit):
        return SpecError(reason, *error.suggestions)
    return SpecError(reason, _SAME_STATE, Suggestion("name each axis that varies in dynamic_axes."))


def _check_batched(step: Package, role: str) -> None:
    if any(map(has_slots, step.variants)):
        return
    reports = [(name, r) for variant in step.variants for name, r in variant.reports.items()]
    for name, report in reports:
        if report.strategy != "retraced":
            raise SpecError(
                f"{role} cannot be batched, as its dimension {name!r} is {report.strategy}: "
                f"{report.reason}.",
                Suggestion("give it buckets, and use ops that can be padded along it."),
                location=report.location,
            )
    raise SpecError(
        f"{role} cannot be batched: it has a PRNG key in its state, a while loop inside other "
        "control flow, a foreign call, a batching rule of its own or an op that jax.vmap does not "
        "take, or it comes from an older file or from jax.export.",
        Suggestion("keep keys as jax.random.key_data, flatten the loops, or export again."),
    )


def prefilled(prefill: Package, step: Package, sizes: Mapping[str, int]) -> tuple[Any, Shapes]:
    """The shape of the logits, and those of the state, for a prompt of these sizes."""
    variant = prefill.variant(sizes)
    values = variant.values(prefill.traced_sizes(sizes))
    shapes = prefill.vouched.crop((spec.at(values) for spec in variant.outputs), sizes)
    return shapes[0], tuple(shapes[i] for i in state_positions(step.signature, variant.result))


def check_logits(role: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape[:-1]) != 1 or not shape[-1]:
        raise SpecError(
            f"{role} must return one token's logits, of shape (1, vocabulary); got {shape}.",
            Suggestion("pass one sequence, and return the logits of its last position."),
        )


def check_first_steps(prefill: Package, steps: Steps) -> None:
    """Follows the shapes of a prompt through two steps. A few prompts are tried."""
    limits: dict[str, AtLimit] = {}
    for sizes in _prompts(prefill):
        try:
            logits, shapes = prefilled(
                prefill, steps.runner.package, prefill.signature.check(sizes)
            )
        except ShapeError:  # prefill itself does not take these sizes.
            continue
        if (limit := _follow(steps, logits, shapes)) is None:
            return
        limits.setdefault(*limit)
    for role in "decode", "prefill":
        if role in limits:
            raise _misfit(role, limits[role])


def _prompts(prefill: Package) -> Iterator[dict[str, int]]:
    """Sizes for one sequence: a short one, then ever longer ones, then the shortest."""
    dims = prefill.signature.dims
    rows = {v.variables[n].dim for v in prefill.variants for n in names(*v.outputs[0].shape[:1])}
    fixed = {**dict.fromkeys(rows & dims.keys(), 1), **prefill.pinned}
    for steps in *(2**power for power in range(3, 17)), 1, 0:
        sizes = {n: min(dim.low + steps * dim.multiple_of, dim.high) for n, dim in dims.items()}
        yield sizes | fixed
    yield typical(dims, prefill.signature.constraints) | fixed


def _follow(steps: Steps, first: tuple[int, ...], shapes: Shapes) -> tuple[str, AtLimit] | None:
    """If decode does not take the sizes of some state, who returned it, and why not."""
    role = "prefill"
    try:
        check_logits(role, first)
        plan, role = steps.plan(shapes), "decode"
        check_logits(role, plan.logits)
        steps.plan(plan.after)
    except AtLimit as error:
        return role, error
    except ShapeError as error:
        raise _misfit("decode" if isinstance(error, OtherForm) else role, error) from None
    token, *_ = steps.runner.package.signature.arrays.values()
    if max(first[-1], plan.logits[-1]) - 1 > jnp.iinfo(token.dtype).max:
        raise SpecError(
            f"decode takes a token of {token.dtype}, too small for {plan.logits[-1]} logits.",
            Suggestion("export it with an int32 token."),
        )
    if plan.logits[-1] != first[-1] and not names(plan.launch.variant.outputs[0].shape[-1]):
        raise SpecError(
            f"prefill returns {first[-1]} logits, but decode {plan.logits[-1]}.",
            Suggestion("export both from one model."),
        )
    return None
