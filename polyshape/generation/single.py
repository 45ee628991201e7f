"""One step function that takes any number of tokens, and so reads the prompts too."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import host
from polyshape.generation import pair, stacks
from polyshape.generation.pool import Cursor, widest
from polyshape.generation.rewinding import Rewinder
from polyshape.generation.sampling import Rows
from polyshape.generation.slots import Slots
from polyshape.inputs.trees import label
from polyshape.ir.package import Package
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.steps import is_step, new_tokens, state_positions
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import substitute, var
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded, aval_of
from polyshape.runtime.batching.steps import AtLimit, Shapes, Steps, reads_prompts
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.method import Method

# The most tokens that the step is tried on.
_TRIED = 40
_TWO_MODELS = Suggestion("give ps.Generator two models, prefill and decode.")


def is_single(package: Package) -> bool:
    is_each_a_step = all(is_step(package.signature, v.result) for v in package.variants)
    return is_each_a_step and reads_prompts(package)


@dataclasses.dataclass
class _Trial:
    """The logits for some tokens, and the state after each of the pieces that they were fed in."""

    logits: Array
    states: list[list[Array]]


class Single:
    """It is checked when it is made.

    Attributes:
        token: The type of the tokens that it takes.
        vocabulary: How many logits it returns for a token.
        initial: The state before any token.
    """

    def __init__(
        self, method: Method, initial_state: Any, max_batch: int, budget: int | None
    ) -> None:
        if not is_single(method.package):
            raise SpecError(
                "A generator of one model needs step(tokens, state), with integer tokens of shape "
                "(1, new) for any new from 1 up. It must return (logits, state), with logits of "
                "shape (1, new, vocabulary), and the arrays in the state that it takes.",
                Suggestion('name that axis in dynamic_axes, as in {"tokens": {1: "new"}}.'),
                _TWO_MODELS,
            )
        pair.check(method, method, "step")
        self.method = method
        self.steps = Steps(method.runner, max_batch, budget, reads_prompts=True)
        self.token, *_ = method.package.signature.arrays.values()
        self.initial = self._initial(initial_state)
        self._shapes = tuple(x.shape for x in self.initial)
        self.vocabulary = self._vocabulary()
        self.rewinder = self._tried()

    def start(self) -> Cursor:
        return Cursor(self.initial, self._shapes, is_shared=True)

    def _initial(self, given: Any) -> list[Padded]:
        method, signature = self.method, self.method.package.signature
        _, *specs = signature.arrays.values()
        if given is None:
            sizes = dict.fromkeys(signature.dims, 0) | {str(size): 1 for size in self.token.shape}
            arrays = [np.zeros(spec.at(sizes), spec.dtype) for spec in specs]
        else:
            taken = method.flatten((np.zeros((1, 1), self.token.dtype), given), {})[1]
            method.runner.check_types([*map(aval_of, taken, signature.arrays)])
            arrays = [np.asarray(x, spec.dtype) for x, spec in zip(taken[1:], specs, strict=True)]
        device = method.runner.placement.devices[0]
        return [stacks.placed(x, s.weak_type, device) for x, s in zip(arrays, specs, strict=True)]

    def _vocabulary(self) -> int:
        try:
            first = self.steps.plan(self._shapes)
        except ShapeError as error:
            raise SpecError(
                f"The step does not take its initial state. {error.reason}",
                Suggestion('let the state be empty, with ps.Dim("past", min=0).'),
                Suggestion("pass initial_state=."),
            ) from None
        variants, size = self.method.package.variants, first.logits[-1]
        if any(variant.outputs[0].shape[-1] != size for variant in variants):
            raise SpecError("The number of the step's logits must be fixed.", _TWO_MODELS)
        if size - 1 > jnp.iinfo(self.token.dtype).max:
            raise SpecError(
                f"The step takes tokens of {self.token.dtype}, too small for {size} logits.",
                Suggestion("export it with int32 tokens."),
            )
        return size

    def prompt(self, args: Sequence[Any], kwargs: Any) -> list[int]:
        """A request's tokens."""
        name = label(next(iter(self.method.package.signature.arrays)))
        given = [*args, *kwargs.values()]
        tokens = np.asarray(given[0]) if len(given) == 1 and {*kwargs} <= {name} else None
        if tokens is None or tokens.shape not in ((tokens.size,), (1, tokens.size)):
            raise ShapeError(f"A request is one array, {name}, of shape (1, length) or (length,).")
        if not tokens.size:
            raise ShapeError("The prompt is empty, and the model needs a token to start from.")
        if tokens.dtype.kind not in "iu" or (tokens.astype(self.token.dtype) != tokens).any():
            raise ShapeError(f"The prompt must have integers that fit in {self.token.dtype}.")
        return tokens.reshape(-1).tolist()  # type: ignore[no-any-return]

    def chunk(self, fed: int, length: int) -> int:
        """How many tokens of a prompt come next. The last is alone if a mark must go before it."""
        apart = self.rewinder.needs_marks and length - fed > 1
        return min(self.steps.chunk - fed % self.steps.chunk, length - fed - apart)

    def peak(self, length: int, max_tokens: int) -> Sizes | None:
        """The capacities that a request will need. It raises if its prompt is too long."""
        steps, shapes = self.steps, self._shapes
        try:
            for fed in range(0, length - 1, steps.chunk):
                shapes = steps.plan(shapes, min(steps.chunk, length - 1 - fed), steps.chunk).after
            last, reading = steps.plan(shapes), steps.plan(shapes, 1, steps.chunk)
        except AtLimit as error:
            raise AtLimit(
                f"The step does not take a prompt of {length} tokens. {error.reason}",
                *error.suggestions,
            ) from None
        count = max(max_tokens, 1) + steps.draft_width
        return widest([steps.peak_capacities(last, count), reading.capacities or {}])

    def _tried(self) -> Rewinder:
        """Refuses a step whose answers depend on how the tokens are cut into pieces."""
        count = next((n for n in range(_TRIED, 1, -1) if self._takes(n)), None)
        if count is None:
            raise SpecError("The step does not take two tokens at once, and then one.", _TWO_MODELS)
        rng, half = np.random.default_rng(0), count // 2
        tokens, others = rng.integers(self.vocabulary, size=(2, count + 1)).tolist()
        whole = self._feed(tokens, [count, 1])
        changed = self._feed(tokens[:half] + others[half:], [count, 1])
        if not self._agree(whole.logits[:half], changed.logits[:half], 1e-5):
            raise _differs("its logits for a token depend on the tokens that come after it")
        pieces = self._feed(tokens, [n for n in (half, 1, count - half - 1, 1) if n])
        if not self._agree(whole.logits, pieces.logits, self._tolerance()):
            raise _differs(f"its logits for {count} tokens differ if those come in pieces")
        # Its old rows stay where they are, and its new ones owe nothing to later tokens.
        states = zip(*pieces.states[:2], whole.states[0], changed.states[0], strict=True)
        return Rewinder(
            [
                axis if axis is not None and _same(a.shape, a, b) and _same(a.shape, c, d) else None
                for axis, (a, b, c, d) in zip(self._growing_axes(), states, strict=True)
            ]
        )

    def _takes(self, count: int) -> bool:
        with contextlib.suppress(AtLimit):
            if count <= self.steps.chunk:
                self.steps.plan(self._after(self._shapes, count), 1, self.steps.chunk)
                return True
        return False

    def _after(self, shapes: Shapes, count: int) -> Shapes:
        plan = self.steps.plan(shapes, count, self.steps.chunk)
        if plan.logits[:2] != (1, count):
            raise SpecError(
                f"For {count} tokens, the step returns logits of shape {plan.logits}.",
                Suggestion("return those of every token, as (1, new, vocabulary)."),
            )
        return plan.after

    def _feed(self, tokens: list[int], counts: Sequence[int]) -> _Trial:
        slots, cursor, logits, states = Slots(self.method, self.steps), self.start(), [], []
        for count in counts:
            self._after(cursor.shapes, count)
            piece = tokens[cursor.fed : cursor.fed + count]
            (rows,) = slots.run({cursor: piece}, self.steps.chunk).values()
            if not isinstance(rows, Rows):
                raise rows
            flat = np.asarray(rows.data).reshape(-1)[rows.start :][: count * rows.room]
            logits.append(flat.reshape(count, -1)[:, : rows.size].astype(np.float64))
            cursor.leave()
            states.append(
                [np.array(np.asarray(x.data)[host.corner(x.shape)]) for x in cursor.state]
            )
        return _Trial(np.concatenate(logits), states)

    def _tolerance(self) -> float:
        """Narrow types round more, and an accelerator may use one unasked."""
        variants, device = self.method.package.variants, self.method.runner.placement.devices[0]
        dtypes = (x.dtype for x in variants[0].outputs if jnp.issubdtype(x.dtype, jnp.floating))
        is_narrow = any(v.has_narrow_sums for v in variants) or any(x.itemsize < 4 for x in dtypes)
        return 0.04 if is_narrow else 1e-3 if device.platform == "cpu" else 0.01

    @staticmethod
    def _agree(first: Array, second: Array, tolerance: float) -> bool:
        """Within a share of the spread of the values."""
        finite = first[np.isfinite(first) & (abs(first) < 1e8)]  # The rest rule tokens out.
        spread = abs(finite - finite.mean()).max() if finite.size else 0
        return bool(np.allclose(first, second, 1e-5, tolerance * spread, equal_nan=True))

    def _growing_axes(self) -> Iterator[int | None]:
        """For each array of the state, its only dynamic axis if that gains a row for each token."""
        signature, new = self.method.package.signature, new_tokens(self.method.package.signature)
        rows = {str(self.token.shape[0]): 1}
        for i, spec in enumerate([*signature.arrays.values()][1:]):
            found = set()
            for variant in self.method.package.variants:
                result = variant.outputs[at := state_positions(signature, variant.result)[i]]
                known = rows | _fixed_sizes(variant)
                gains = tuple(
                    substitute(in_dimensions(after, variant.variables) - before, known)
                    for before, after in zip(spec.shape, result.shape, strict=True)
                )
                changed = [axis for axis, gain in enumerate(gains) if gain != 0]
                grows = len(changed) == 1 and gains[changed[0]] == substitute(var(str(new)), known)
                found.add(changed[0] if grows and at in variant.moved else None)
            yield found.pop() if len(found) == 1 else None


def _same(shape: tuple[int, ...], first: Array, second: Array) -> bool:
    """Bit for bit, in their leading corners of this shape."""
    return bool(first[host.corner(shape)].tobytes() == second[host.corner(shape)].tobytes())


def _fixed_sizes(variant: Variant) -> dict[str, int]:
    """Those of the dimensions that have but one size in a variant."""
    found = {v.dim: v.size(v.low) for v in variant.variables.values() if v.low == v.high}
    for guard in variant.guards:
        condition = guard.condition
        if condition.op in ("==", "<=", ">=") and len(condition.names) == 1:
            (name,) = condition.names
            sizes = [size for size in range(3) if condition.holds({name: size})]
            if name not in {v.dim for v in variant.variables.values()} and 0 < len(sizes) < 3:
                found[name] = sizes[-1]
    return found


def _differs(how: str) -> SpecError:
    return SpecError(
        f"The step cannot read a prompt in chunks: {how}.",
        Suggestion("count positions from the size of the state, and mask each token's future."),
        _TWO_MODELS,
    )
