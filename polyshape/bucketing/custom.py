"""Padding rules for users' own primitives, FFI targets and kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching

from polyshape.bucketing.blocks import in_whole_blocks
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.policies import checked_int
from polyshape.bucketing.site import RULES, Rule, Site
from polyshape.lowering import compat
from polyshape.lowering.dims import Size
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import Array, Equation

_REGISTERED: dict[core.Primitive | str, Rule] = {}


class PaddedArray:
    """An operand as a custom rule sees it.

    Attributes:
        data: The array at its bucket's shape. The leading corner is real, the rest is garbage.
        sizes: The true size of each axis, as int32 scalars.
    """

    def __init__(self, operand: Operand) -> None:
        self._operand = operand
        self.data = operand.data
        self.sizes = tuple(map(operand.extents.value, operand.shape))

    def masked(self, value: Array, axes: Iterable[int] | None = None) -> Array:
        """`data` with `value` in the padding along `axes` (default: all)."""
        return self._operand.masked(value, axes)


def register_padding(target: core.Primitive | str, rule: str | Callable[..., Any]) -> None:
    """Gives a custom primitive, or an FFI target by name, an exact padded form.

    Args:
        target: The primitive, or the name of the FFI target.
        rule: Either a declaration of axes, such as `"n _, _"`: one term per operand, with a name
            for each axis that the op treats independently, `_` for one that it does not, and
            optionally a leading `...` for any number of independent axes. Or a function
            `rule(op, *operands)`, which gets `PaddedArray`s and returns the padded results;
            `op(*arrays)` applies the original op at the bucket's shape.
    """
    if not isinstance(target, core.Primitive | str):
        raise SpecError(
            f"{target!r} is neither a primitive nor the name of an FFI target.",
            Suggestion("wrap a function, such as a Pallas kernel, with ps.with_padding."),
        )
    _REGISTERED[target] = _as_rule(rule)


def with_padding(
    fn: Callable[..., Any], rule: str | Callable[..., Any], multiple_of: int | None = None
) -> Callable[..., Any]:
    """`fn`, a function of arrays, as one op with the given padding rule (see `register_padding`).

    `fn` is called again at each bucket's shape, so a Pallas kernel gets the right grid. If it takes
    only multiples of its block along the axes that a declaration names, those are padded to one.

    Args:
        multiple_of: That block. A power of two is found by trying, if `fn` raises for other sizes.
    """
    parsed = _as_rule(rule)
    if multiple_of is not None:
        checked_int(multiple_of, "multiple_of", 1)
        if not isinstance(rule, str):
            raise SpecError('multiple_of needs a declaration of axes, such as "n _".')

    @functools.wraps(fn)
    def wrapped(*args: Any) -> Any:
        labels = _labels(_terms(rule), [*map(np.ndim, args)]) if isinstance(rule, str) else None
        kernel = fn if labels is None else in_whole_blocks(fn, labels, args, multiple_of)

        def flat(*arrays: Array) -> list[Array]:
            return jax.tree.leaves(kernel(*arrays))

        shapes, tree = jax.tree.flatten(jax.eval_shape(kernel, *args))
        results = _opaque_p.bind(
            *args,
            fn=flat,
            rule=parsed,
            results=tuple(jax.core.ShapedArray(s.shape, s.dtype) for s in shapes),
        )
        return jax.tree.unflatten(tree, results)

    return wrapped


def _batch(
    _: object,
    args: Sequence[Array],
    axes: Sequence[int | None],
    *,
    fn: Callable[..., Any],
    **__: object,
) -> Any:
    results = jax.vmap(fn, tuple(axes))(*args) if any(a is not None for a in axes) else fn(*args)
    return results, [0 if any(a is not None for a in axes) else None] * len(results)


# A transformation of the op sees through it. The rule does not describe the transformed op.
_opaque_p = core.Primitive("with_padding")
_opaque_p.multiple_results = True
_opaque_p.def_impl(lambda *args, fn, **_: fn(*args))
_opaque_p.def_abstract_eval(lambda *_, results, **__: results)
compat.register_lowering(_opaque_p, compat.lower_fun(_opaque_p.impl, multiple_results=True))
compat.needs_devices(_opaque_p)  # As `custom_partitioning` does.
ad.primitive_jvps[_opaque_p] = lambda primals, tangents, *, fn, **_: jax.jvp(
    fn, tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
)
batching.fancy_primitive_batchers[_opaque_p] = _batch
RULES[_opaque_p.name] = Rule(
    lambda site, *operands, rule, **_: rule.fn(site, *operands), False, "what its rule excludes"
)


def label(eqn: Equation) -> str:
    """The equation's name in messages."""
    name: str = eqn.primitive.name
    return f"{name} {eqn.params['target_name']!r}" if name == "ffi_call" else name


def rule_for(eqn: Equation) -> Rule | None:
    is_ffi = eqn.primitive.name == "ffi_call"
    return _REGISTERED.get(eqn.params["target_name"] if is_ffi else eqn.primitive)


def _as_rule(rule: str | Callable[..., Any]) -> Rule:
    if callable(rule):

        def by_function(site: Site, *operands: Operand, **_: object) -> Any:
            def op(*arrays: Array) -> Any:
                results = site.bind(*arrays)
                return results[0] if isinstance(results, list) and len(results) == 1 else results

            return jax.tree.leaves(rule(op, *map(PaddedArray, operands)))

        return Rule(by_function, False, "")

    return Rule(functools.partial(_by_declaration, rule, _terms(rule)), False, "")


def _terms(rule: object) -> list[list[str]]:
    terms = [term.split() for term in rule.split(",")] if isinstance(rule, str) else [["?"]]
    if not all(a.isidentifier() or (a, i) == ("...", 0) for t in terms for i, a in enumerate(t)):
        raise SpecError(
            f"{rule!r} is not a padding rule.",
            Suggestion('pass a function, or one term per operand, such as "batch _, _".'),
        )
    return terms


def _labels(terms: Sequence[list[str]], ranks: Sequence[int]) -> list[list[str]] | None:
    """A name or `_` for each axis of each operand, if the declaration fits them."""
    labels = [
        [*(f"...{i}" for i in range(rank - len(term), -1, -1)), *term[1:]]
        if "..." in term
        else term
        for term, rank in zip(terms, ranks, strict=False)
    ]
    return labels if len(terms) == len(ranks) and [*map(len, labels)] == [*ranks] else None


def _by_declaration(
    text: str, terms: list[list[str]], site: Site, *operands: Operand, **_: object
) -> Any:
    labels = _labels(terms, ranks := [x.ndim for x in operands])
    if labels is None:
        site.refuse(f"has operands of ranks {ranks}, but its rule is {text!r}")
    independent: set[Size] = set()
    for term, x in zip(labels, operands, strict=True):
        axes = list(zip(term, x.shape, strict=True))
        site.require_unpadded("axes marked _", *(size for name, size in axes if name == "_"))
        independent.update(size for name, size in axes if name != "_")
    made = (size for shape in site.shapes for size in shape if size not in independent)
    site.require_unpadded("result axes that no operand has", *made)
    return site.bind(*(x.masked(0) for x in operands))
