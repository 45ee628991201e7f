"""A decoder's step: a function from `(token, state)` to `(logits, state)`."""

from __future__ import annotations

import jax.numpy as jnp

from polyshape.inputs.signature import Signature
from polyshape.inputs.trees import Tree

# The default number of a generator's slots.
MAX_BATCH = 16


def is_step(signature: Signature, result: Tree) -> bool:
    """Whether it has that form, with the same arrays in both states."""
    if not signature.arrays or signature.integers or not is_logits_and_state(result):
        return False
    (path, token), *state = signature.arrays.items()
    is_token = len(path) == 1 and len(token.shape) == 2 and jnp.issubdtype(token.dtype, jnp.integer)
    return (
        is_token
        and all(size == 1 for size in token.shape if isinstance(size, int))
        and len({path[0] for path, _ in state}) <= 1
        and {path[1:] for path, _ in state} == set(result.root.children[1].array_paths())
    )


def new_tokens(signature: Signature) -> str | None:
    """The dimension that counts a step's tokens, if it takes any number of them."""
    size = next(iter(signature.arrays.values())).shape[1]
    return str(size) if str(size) in signature.dims else None


def is_logits_and_state(result: Tree) -> bool:
    root = result.root
    is_pair = root.kind in ("tuple", "list", "namedtuple") and len(root.children) == 2
    return is_pair and root.children[0].kind == "array"


def state_positions(signature: Signature, result: Tree) -> list[int]:
    """For each array of the state that a step takes, its position among a result's arrays."""
    positions = {path: i for i, path in enumerate(result.root.children[1].array_paths(), 1)}
    return [positions[path[1:]] for path in list(signature.arrays)[1:]]
