"""Reads sizes and conditions from text. Python's parser builds the tree; nothing is executed."""

from __future__ import annotations

import ast
import re

from polyshape.lowering.dims.condition import Condition
from polyshape.lowering.dims.expr import Size, apply, product, terms_of, var
from polyshape.lowering.errors import SpecError

RESERVED = ("floordiv", "mod", "max", "min")
MAX_TERMS = 4096
MAX_DEGREE = 16
_COMPARISONS = {ast.GtE: ">=", ast.Gt: ">", ast.LtE: "<=", ast.Lt: "<", ast.Eq: "=="} | {
    ast.NotEq: "!="
}
_GRAMMAR = "names, integers, + - * // % ^, and floordiv, mod, max or min of two sizes"


def parse(text: str) -> Size:
    """Parses a size such as `"2*n + 1"`, in Python's or `jax.export`'s notation."""
    tree, identifiers = _tree(text)
    return _checked(tree, identifiers, text)


def parse_condition(text: str) -> Condition:
    """Parses one comparison such as `"seq >= 2"`."""
    tree, identifiers = _tree(text)
    match tree:
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            a, b = (_checked(side, identifiers, text) for side in (left, right))
            return Condition.of(a, _COMPARISONS[type(op)], b)
    raise SpecError(f"The constraint {text!r} is not one comparison, such as 'seq >= 2'.")


def _tree(text: str) -> tuple[ast.expr, list[str]]:
    # Names go in as placeholders, so that keywords such as `in` are usable and none is normalised.
    identifiers: list[str] = []

    def placeholder(match: re.Match[str]) -> str:
        identifiers.append(match[0])
        return f"v{len(identifiers) - 1}"

    source = re.sub(r"[^\W\d]\w*", placeholder, " ".join(text.split())).replace("^", "**")
    try:
        if "#" in source:
            raise SyntaxError
        return ast.parse(source, mode="eval").body, identifiers
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise SpecError(f"Cannot read {text[:200]!r} as a size. Use {_GRAMMAR}.") from None


def _checked(node: ast.expr, identifiers: list[str], text: str) -> Size:
    try:
        return _size(node, identifiers)
    except ZeroDivisionError:
        raise SpecError(f"The size {text[:200]!r} divides by zero.") from None
    except (OverflowError, RecursionError):
        raise SpecError(
            f"The size {text[:200]!r} is too complex: the limits are {MAX_TERMS} terms, "
            f"degree {MAX_DEGREE} and 64-bit coefficients."
        ) from None
    except SyntaxError:
        raise SpecError(f"Cannot read {text[:200]!r} as a size. Use {_GRAMMAR}.") from None


def _multiply(a: Size, b: Size) -> Size:
    if len(terms_of(a)) * len(terms_of(b)) > MAX_TERMS:
        raise OverflowError
    result = product((a, b))
    if any(len(m) > MAX_DEGREE or abs(k) >= 2**64 for m, k in terms_of(result).items()):
        raise OverflowError
    return result


def _size(node: ast.expr, identifiers: list[str]) -> Size:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name) if identifiers[int(name[1:])] not in RESERVED:
            return var(identifiers[int(name[1:])])
        case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
            return _size(operand, identifiers) * (-1 if isinstance(op, ast.USub) else 1)
        case ast.Call(ast.Name(name), [x, y], []) if identifiers[int(name[1:])] in RESERVED:
            return apply(identifiers[int(name[1:])], _size(x, identifiers), _size(y, identifiers))
        case ast.BinOp(left, op, right):
            a, b = _size(left, identifiers), _size(right, identifiers)
            match op:
                case ast.Add():
                    return a + b
                case ast.Sub():
                    return a - b
                case ast.Mult():
                    return _multiply(a, b)
                case ast.FloorDiv():
                    return a // b
                case ast.Mod():
                    return a % b
                case ast.Pow() if isinstance(b, int) and b >= 0:
                    if b > 64:
                        raise OverflowError
                    result: Size = 1
                    for _ in range(b):
                        result = _multiply(result, a)
                    return result
    raise SyntaxError
