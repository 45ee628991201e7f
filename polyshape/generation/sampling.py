"""Chooses a request's next token from its logits, where those are. No option needs a compile.

One function does it. On a CPU NumPy runs it on XLA's own buffer. On an accelerator it is compiled,
and only the token and its log-probabilities come back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import Meta

from polyshape.inputs import fields
from polyshape.lowering.errors import Error, Suggestion
from polyshape.lowering.types import Array, Device

MAX_LOGPROBS = 20
_Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
_Penalty = Annotated[float, Meta(ge=-100, le=100, description="a number from -100 to 100")]
_Bias = dict[fields.Count, Annotated[float, Meta(le=1e30)]]
_Top = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS, description=f"from 0 to {MAX_LOGPROBS}")]


class Sampling(msgspec.Struct, frozen=True):
    """A request's options, checked. A `temperature` of 0 is greedy."""

    max_tokens: fields.Count
    stop_tokens: Annotated[frozenset[fields.Count], Meta(description="a list of token ids")]
    temperature: fields.Finite = 1.0
    top_k: fields.Limit | None = None
    top_p: Annotated[float, Meta(gt=0, le=1, description="above 0 and at most 1")] = 1.0
    min_p: _Share = 0.0
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100, description="from 0.01 to 100")] = 1
    logit_bias: Annotated[_Bias, Meta(description="a number for each of some token ids")] = {}
    logprobs: _Top | None = None
    prompt_logprobs: _Top | None = None

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> Sampling:
        """From those of a call, by name. It ignores any others."""
        given = {name: arguments.get(name) for name in Sampling.__struct_fields__}
        if all(given.get(name) is None for name in ("temperature", "top_k", "top_p", "min_p")):
            given["temperature"] = 0.0
        if np.iterable(stops := given["stop_tokens"]) and not isinstance(stops, str | bytes):
            given["stop_tokens"] = [np.asarray(token).tolist() for token in stops]
        if isinstance(bias := given.get("logit_bias"), Mapping):
            given["logit_bias"] = dict(map(_plain, bias.items()))
        return fields.read(Sampling, given)


def _plain(pair: Iterable[Any]) -> list[Any]:
    return [x.item() if isinstance(x, np.generic) else x for x in pair]


class Logprob(NamedTuple):
    """A token's log-probability by the model's own logits, before any option has changed them.

    Attributes:
        top: The same for the likeliest tokens in its place, by id, from the likeliest down.
    """

    value: float
    top: dict[int, float]


class Rows(NamedTuple):
    """A sequence's logits within a step's result, counted through all its elements.

    Attributes:
        start: Where its first row begins.
        room: The distance between rows, of which `size` elements are real.
    """

    data: Array
    start: int
    room: int
    size: int


class _Knobs(NamedTuple):
    """For NumPy, None stands for one that does nothing."""

    divisors: Array
    bias: Array
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array


def _choose(xp: Any, logits: Array, knobs: _Knobs, noise: Array) -> Array:
    """The token, or -1 if the logits allow none. `xp` is `numpy` or `jax.numpy`."""
    if knobs.divisors is not None:
        logits = xp.where(logits > 0, logits / knobs.divisors, logits * knobs.divisors)
    if knobs.bias is not None:
        logits = logits + knobs.bias
    token = best = logits.argmax()  # Of a NaN, if there is one.
    if knobs.temperature is not None:
        weights = xp.exp((logits - logits[best]) / knobs.temperature)
        if knobs.top_k is not None:
            weights = xp.where(_is_likely(xp, logits, weights, knobs), weights, 0)
        if knobs.min_p is not None:
            weights = xp.where(weights >= knobs.min_p, weights, 0)
        # Each token has noise of its own, so rounding changes the draw only where two nearly tie.
        drawn = xp.where(weights > 0, weights / noise, -1).argmax()
        token = xp.where((knobs.temperature > 0) & (logits[best] < np.inf), drawn, best)
    return xp.where(logits[best] > -np.inf, token, -1)


def _is_likely(xp: Any, logits: Array, weights: Array, knobs: _Knobs) -> Array:
    """The `top_k` likeliest tokens, and of those the fewest that make up the share `top_p`."""
    sums = xp.sort(weights)[::-1].cumsum()
    enough = (sums < knobs.top_p * sums[knobs.top_k - 1]).sum() + 1
    count = xp.where(knobs.top_p < 1, enough, knobs.top_k)
    least = xp.sort(logits)[len(logits) - count]
    above, level = logits > least, logits == least
    return above | (level & (level.cumsum() <= count - above.sum()))  # Of equals, the first.


def _score(xp: Any, logits: Array, token: Array) -> tuple[Array, Array, Array]:
    """The token's log-probability, some of the likeliest tokens, and theirs."""
    shifted = logits - logits.max()
    logprobs = shifted - xp.log(xp.exp(shifted).sum())
    count = min(MAX_LOGPROBS, len(logits))
    top = xp.argpartition(-logprobs, count - 1)[:count]
    return logprobs[token], top, logprobs[top]


@functools.partial(jax.jit, static_argnums=0)
def _on_device(room: int, data: Array, at: Array, knobs: _Knobs, key: Array) -> Any:
    """`at` is where the row starts, its size, and the token to score, or -1 for the chosen one."""
    row = jax.lax.dynamic_slice_in_dim(data.reshape(-1), at[0], room)
    row = jnp.where(jnp.arange(room) < at[1], row.astype(jnp.result_type(row, "f")), -np.inf)
    noise = jax.random.exponential(jax.random.wrap_key_data(key, impl="threefry2x32"), (room,))
    token = _choose(jnp, row, knobs, noise)
    return token, _score(jnp, row, jnp.where(at[2] < 0, token, at[2]))


def is_on_host(device: Device) -> bool:
    return bool(device.platform == "cpu")


class Sampler:
    """One request's draws. They depend on its seed and its logits, and on nothing else."""

    def __init__(self, options: Sampling, prompt: Sequence[int] = ()) -> None:
        self._options = options
        self._rng = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self._temperature = min(options.temperature, 1e30) * (options.temperature > 1e-30)
        self._seen = {*prompt} if options.repetition_penalty != 1 else set()
        self._counts: dict[int, int] = {}

    def __call__(self, rows: Rows, i: int = 0) -> tuple[int, Logprob | None]:
        """The token that follows by row `i`. An error leaves the draws to come as they were."""
        before = self._rng.bit_generator.state
        token, score = self._run(rows, i, -1, self._options.logprobs)
        if token < 0:
            self._rng.bit_generator.state = before
            raise Error(
                "The model's logits hold NaN, or rule out every token.",
                Suggestion("check the request's arrays, and the model at this length."),
            )
        self._seen.add(token)
        self._counts[token] = self._counts.get(token, 0) + 1
        return token, score

    def best(self, rows: Rows, i: int) -> int:
        """The token, or -1 if there is none. It is not remembered."""
        return self._run(rows, i, -1, None)[0]

    def score(self, rows: Rows, i: int, token: int) -> Logprob:
        """Of a token of the prompt."""
        _, score = self._run(rows, i, token, self._options.prompt_logprobs)
        assert score is not None
        if math.isnan(score.value):
            raise Error("The model's logits for the prompt hold NaN.")
        return score

    def _run(self, rows: Rows, i: int, token: int, top: int | None) -> tuple[int, Logprob | None]:
        start, draws = rows.start + i * rows.room, token < 0 and self._temperature > 0
        if is_on_host(rows.data.device):
            row = np.asarray(rows.data).reshape(-1)[start : start + rows.size]
            row = row.astype(np.promote_types(row.dtype, "f"), copy=False)
            with np.errstate(all="ignore"):
                if token < 0:
                    noise = self._rng.standard_exponential(rows.size) if draws else None
                    token = _choose(np, row, self._knobs(rows.size), noise)
                scores = None if top is None else _score(np, row, token)
        else:
            key = self._rng.integers(2**32, size=2, dtype=np.uint32) if draws else _NO_KEY
            at, knobs = np.array([start, rows.size, token], np.int32), self._knobs(rows.room)
            found = _on_device(rows.room, rows.data, at, _whole(knobs, rows.room), key)
            token, scores = jax.device_get(found)
        if scores is None or top is None:
            return int(token), None
        value, ids, values = (x.tolist() for x in scores)
        ranked = sorted(zip(ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
        return int(token), Logprob(value, dict(ranked[: min(top, rows.size)]))

    def _knobs(self, size: int) -> _Knobs:
        options, divisors, bias = self._options, None, None
        if options.repetition_penalty != 1:
            divisors = np.ones(size, np.float32)
            divisors[[t for t in self._seen if 0 <= t < size]] = options.repetition_penalty
        if options.logit_bias or options.presence_penalty or options.frequency_penalty:
            bias = np.zeros(size, np.float32)
            for token, amount in options.logit_bias.items():
                bias[token : token + 1] += amount
            for token, count in self._counts.items():
                bias[token : token + 1] -= (
                    options.presence_penalty + count * options.frequency_penalty
                )
        top_k = min(options.top_k or size, size)
        is_cut = top_k < size or options.top_p < 1
        return _Knobs(
            divisors,
            bias,
            self._temperature or None,
            top_k if is_cut else None,
            options.top_p,
            options.min_p or None,
        )


_NO_KEY = np.zeros(2, np.uint32)


def _whole(knobs: _Knobs, size: int) -> _Knobs:
    """With every knob, so that one executable serves all requests."""
    return _Knobs(
        np.ones(size, np.float32) if knobs.divisors is None else knobs.divisors,
        np.zeros(size, np.float32) if knobs.bias is None else knobs.bias,
        np.float32(knobs.temperature or 0),
        np.int32(knobs.top_k or size),
        np.float32(knobs.top_p),
        np.float32(knobs.min_p or 0),
    )


def compile_for(logits: jax.ShapeDtypeStruct, room: int) -> None:
    """What an accelerator needs to choose from such a result."""
    knobs = _whole(_Knobs(None, None, None, None, 1, None), room)
    _on_device.lower(room, logits, np.zeros(3, np.int32), knobs, _NO_KEY).compile()
