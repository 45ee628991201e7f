"""Groups token lists into padded batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyshape.bucketing.policies import as_policy, checked_int, two_bit
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.lowering.types import Array


class Batch(NamedTuple):
    """Sequences of similar length, padded to one bucket.

    Attributes:
        tokens: int32 `[rows, bucket]`, with the pad id after each row's end.
        lengths: int32 `[rows]`, the true length of each row.
        indices: int32 `[rows]`, each row's position among the sequences given.
    """

    tokens: Array
    lengths: Array
    indices: Array


def _tokens(sequence: object, what: str) -> Array:
    try:
        row = np.asarray(sequence)
    except ValueError:
        row = np.array(None)
    if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
        raise ShapeError(f"{what} must be a flat list of integers; got {str(sequence)[:60]}.")
    narrow = row.astype(np.int32)
    if (narrow != row).any():
        raise ShapeError(f"{what} holds {row[narrow != row][0]}, which does not fit in an int32.")
    return narrow


def pack(
    sequences: Iterable[Sequence[int]],
    buckets: Any = None,
    *,
    pad_id: int = 0,
    token_budget: int | None = None,
) -> list[Batch]:
    """Groups sequences by the bucket of their length, shortest first. It never truncates.

    Args:
        sequences: Lists or arrays of token ids.
        buckets: A policy or a list of lengths. Default: `two_bit()`.
        pad_id: What follows the end of a row.
        token_budget: The most tokens, padding included, in one batch.
    """
    policy = two_bit() if buckets is None else as_policy(buckets)
    checked_int(pad_id, "pad_id", -(2**31))
    budget = None if token_budget is None else checked_int(token_budget, "token_budget", 1)
    if not isinstance(sequences, Iterable):
        raise SpecError(f"pack takes a list of token lists; got {sequences!r}.")
    rows = [_tokens(sequence, f"Sequence {i}") for i, sequence in enumerate(sequences)]
    for i, row in enumerate(rows):
        for what, limit in (("the last bucket", policy.last), ("the token budget", budget)):
            if limit is not None and len(row) > limit:
                raise ShapeError(
                    f"Sequence {i} has {len(row)} tokens, past {what} of {limit}.",
                    Suggestion(f"raise {what}, or truncate the sequence yourself."),
                )
    widths = [min(policy(len(row)), budget or 2**31) for row in rows]
    batches = []
    order = sorted(range(len(rows)), key=widths.__getitem__)
    for width, members in itertools.groupby(order, widths.__getitem__):
        group = np.array(list(members), np.int32)
        most = budget // max(width, 1) if budget else len(group)
        for indices in np.split(group, range(most, len(group), most)):
            tokens = np.full((len(indices), width), pad_id, np.int32)
            for line, i in zip(tokens, indices, strict=True):
                line[: len(rows[i])] = rows[i]
            batches.append(
                Batch(tokens, np.array([len(rows[i]) for i in indices], np.int32), indices)
            )
    return batches
