"""Sizes as a user knows them. The names of a trace's variables are never shown."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

from polyshape.ir.sizes import Variable
from polyshape.lowering.dims import Expr, Size, names, substitute, var
from polyshape.lowering.dims.expr import from_terms, terms_of
from polyshape.lowering.errors import Error

# The name of a data-dependent variable, which is a count plus 1.
_COUNT = re.compile(r"count(\d+)_plus1_*")
_MULTIPLE = re.compile(r"(?<![\w.'])(?:(\d+)\*)?([^\W\d]\w*)(?:( [+-] \d+)(?![\w*])|=(\d+))?")


def shown(size: Size, variables: Mapping[str, Variable]) -> Size:
    """Writes `8*k` as `n`, where `n` was traced as `8*k`. The result is only to be read."""
    for name in sorted(names(size)):
        if (v := variables.get(name)) is None:
            if count := _COUNT.fullmatch(name):
                number = f" {int(count[1]) + 1}" if int(count[1]) else ""
                size = substitute(size, {name: var(f"<selected count{number}>") + 1})
        elif name != v.dim:
            terms = terms_of(size).items()
            whole = from_terms({m: k // v.step for m, k in terms if k % v.step == 0})
            slope = substitute(whole, {name: var(name) + 1}) - whole
            if name not in names(slope):
                size += slope * (var(v.dim) - v.offset - v.step * var(name))
            size = substitute(size, {name: v.value(var(v.dim))})
    return size


def reworded(text: str, variables: Mapping[str, Variable]) -> str:
    """Text in which JAX, or a lower layer, has written sizes."""

    def replace(match: re.Match[str]) -> str:
        factor, name, constant, value = match.groups("")
        if shown(var(name), variables) == var(name):
            return match[0]
        if value and name in variables:
            return f"{variables[name].dim}={variables[name].size(int(value))}"
        is_factor = text.endswith(("- ", "-", "*"), 0, match.start())
        is_factor = is_factor or text.startswith(("*", "^"), match.end())
        size = int(factor or 1) * var(name)
        size = shown(size if is_factor else size + int(constant.replace(" ", "") or 0), variables)
        is_sum = isinstance(size, Expr) and len(size.terms) > 1
        return (f"({size})" if is_sum else str(size)) + constant if is_factor else str(size)

    return _MULTIPLE.sub(replace, text)


def reword(error: BaseException, variables: Mapping[str, Variable]) -> None:
    """Changes the message of an error that may be shown."""
    error.args = tuple(reworded(x, variables) if type(x) is str else x for x in error.args)
    if isinstance(error, Error):
        error.reason = reworded(error.reason, variables)


@contextlib.contextmanager
def in_users_words(variables: Mapping[str, Variable]) -> Iterator[None]:
    """Rewords any error that passes through."""
    try:
        yield
    except Exception as error:
        reword(error, variables)
        raise
