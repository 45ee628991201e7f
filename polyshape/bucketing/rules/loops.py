"""The two forms of a `scan` whose length is padded.

On a CPU it stops at the true length. A GPU's loops are driven by the host, which has to wait for
each step unless it knows their number. So there it runs to the capacity, and skips the padding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays, custom, survey
from polyshape.bucketing.rules.elementwise import ITERATIVE
from polyshape.bucketing.site import RULES, Site
from polyshape.lowering.dims import Size
from polyshape.lowering.types import Array, Equation

# The carry, and the outputs.
State: TypeAlias = tuple[list[Array], list[Array]]

# On garbage, these might never end, fail, or be seen from outside.
NEED_REAL_DATA = {
    *"while random_gamma random_poisson eig eigh schur svd with_padding polyshape_model".split(),
    *ITERATIVE,
    *survey.CALLBACKS,
}


def _can_run_on(scan: Equation, carry: int) -> bool:
    """Whether steps past the end are harmless, and taking them back is cheap."""
    body = scan.params["jaxpr"]
    carried = {v.aval.shape for v in scan.outvars[:carry]}
    for eqn in survey.equations(body):
        name = eqn.primitive.name
        has_rule = name in RULES or name == "platform_index"
        if name in NEED_REAL_DATA or not has_rule or custom.rule_for(eqn):
            return False
        is_update = name.startswith(("scatter", "dynamic_update_slice"))
        if is_update and eqn.outvars[0].aval.shape in carried:  # In place, unless it is kept.
            return False
    return not scan.effects


def padded_scan(
    site: Site,
    body: Callable[[Sequence[Array], Sequence[Array]], State],
    initial: list[Array],
    xs: Sequence[Array],
    blank: list[Array],
    length: Size,
    reverse: bool,
    unroll: Size,
) -> State:
    """`lax.scan` of `body`, whose outputs are written into `blank`."""
    steps, capacity = site.value(length), site.capacity(length)
    has_two_forms = _can_run_on(site.eqn, len(initial))
    if has_two_forms:
        body = jax.jit(body, inline=True)  # It is traced once.

    def step(i: Array, state: State) -> State:
        at: dict[str, Any] = {"index": i, "axis": 0, "allow_negative_indices": False}
        carry, row = body(state[0], [lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in xs])
        return carry, [
            lax.dynamic_update_index_in_dim(*pair, **at) for pair in zip(state[1], row, strict=True)
        ]

    def to_length() -> State:
        def one(count: Array, state: State) -> State:
            return step(steps - 1 - count if reverse else count, state)

        result: State = lax.fori_loop(np.int32(0), steps, one, (initial, blank))
        return result

    def to_capacity() -> State:
        width = unroll if isinstance(unroll, int) else 0
        if width == 0:  # All steps in one.
            width = capacity if isinstance(capacity, int) else 1
        trips = (capacity + width - 1) // width

        def trip(state: tuple[Array, State], _: object) -> tuple[tuple[Array, State], None]:
            return lax.scan(one, state, length=width, unroll=True)[0], None

        def one(state: tuple[Array, State], _: object) -> tuple[tuple[Array, State], None]:
            i, (old, ys) = state
            new, ys = step(i, (old, ys))
            carry = [lax.select(i < steps, *pair) for pair in zip(new, old, strict=True)]
            return (i - 1 if reverse else i + 1, (carry, ys)), None

        first = jnp.asarray(trips * width - 1 if reverse else 0, np.int32)
        longer = [arrays.fit_axis(y, 0, trips * width) for y in blank]
        start = first, (initial, longer)
        rows = lax.iota(np.int32, trips)  # As `length=`, JAX 0.10 takes no symbolic size.
        (_, (carry, ys)), _ = lax.scan(one if width == 1 else trip, start, rows)
        return carry, [arrays.fit(y, like.shape) for y, like in zip(ys, blank, strict=True)]

    if not has_two_forms:
        return to_length()
    result: State = lax.platform_dependent(cpu=to_length, default=to_capacity)
    return result
