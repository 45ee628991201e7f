"""Chooses a request's next token from its logits, in NumPy, so that no option needs a compile."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from polyshape.inputs import fields
from polyshape.lowering.errors import Error, Suggestion
from polyshape.lowering.types import Array

# Most of the probability lies in few tokens, so `top_p` first sorts only this many.
_LIKELY = 256


class Sampling(msgspec.Struct, frozen=True):
    """A request's options, checked. A `temperature` of 0 is greedy."""

    max_tokens: fields.Count
    stop_tokens: Annotated[frozenset[fields.Count], Meta(description="a list of token ids")]
    temperature: fields.Finite = 1.0
    top_k: fields.Limit | None = None
    top_p: Annotated[float, Meta(gt=0, le=1, description="above 0 and at most 1")] = 1.0
    seed: int | None = None

    @staticmethod
    def of(
        max_tokens: int, temperature: Any, top_k: Any, top_p: Any, seed: Any, stop_tokens: Any
    ) -> Sampling:
        if temperature is None and top_k is None and top_p is None:
            temperature = 0.0
        if np.iterable(stop_tokens) and not isinstance(stop_tokens, str | bytes):
            stop_tokens = [np.asarray(token).tolist() for token in stop_tokens]
        given = max_tokens, stop_tokens, temperature, top_k, top_p, seed
        return fields.read(Sampling, dict(zip(Sampling.__struct_fields__, given, strict=True)))


class Sampler:
    """One request's draws. They depend on its seed and its logits, and on nothing else."""

    def __init__(self, options: Sampling) -> None:
        self._options = options
        seed = None if options.seed is None else options.seed % 2**64
        self._rng = np.random.default_rng(seed) if options.temperature else None

    def __call__(self, logits: Array) -> int:
        logits = logits.reshape(-1).astype(np.promote_types(logits.dtype, "f"), copy=False)
        best = int(logits.argmax())  # Of a NaN, if there is one.
        if np.isnan(logits[best]) or logits[best] == -np.inf:
            raise Error(
                "The model's logits hold NaN, or rule out every token.",
                Suggestion("check the request's arrays, and the model at this length."),
            )
        if self._rng is None or logits[best] == np.inf:
            return best
        # Each token has noise of its own, so rounding changes the draw only where two nearly tie.
        noise = self._rng.standard_exponential(len(logits))
        with np.errstate(all="ignore"):
            weights = np.exp((logits - logits[best]).astype(float) / self._options.temperature)
            kept = self._kept(logits, weights)
            return int(kept[np.nanargmax(weights[kept] / noise[kept])])

    def _kept(self, logits: Array, weights: Array) -> Array:
        """The `top_k` likeliest tokens, and of those the fewest that make up the share `top_p`."""
        top_k, top_p = self._options.top_k or len(logits), self._options.top_p
        kept = _largest(logits, top_k) if top_k < len(logits) else np.arange(len(logits))
        if top_p == 1:
            return kept
        goal, count = top_p * weights[kept].sum(), _LIKELY
        while True:
            order = _largest(logits, min(count, len(kept)))
            sums = weights[order].cumsum()
            if sums[-1] >= goal or count >= len(kept):
                return order[: np.searchsorted(sums, goal) + 1]
            count *= 8


def _largest(values: Array, count: int) -> Array:
    """Their positions, from the largest down. Of equal values the first counts as larger."""
    (found,) = np.nonzero(values >= np.partition(values, -count)[-count])
    return found[np.argsort(-values[found], kind="stable")[:count]]
