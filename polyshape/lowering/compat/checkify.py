"""`checkify`'s `Error` in plain data, so that a file can hold one among a model's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend import source_info_util

from polyshape.lowering.compat.names import private
from polyshape.lowering.types import TreeDef

_KINDS = "DivisionByZeroError NaNError OOBError FailedCheckError".split()
_EXCEPTIONS = {name: private(f"checkify:{name}", otherwise=False) for name in _KINDS}
_Effect = private("checkify:ErrorEffect", otherwise=False)
Error = checkify.Error


def plain_effect(key: Any) -> Any:
    """The key of one of an `Error`'s dicts as plain data. Any other is returned as it is."""
    if type(key) is not _Effect:
        return key
    return key.error_type.__name__, str(key.shape_dtypes)


def plain_exception(treedef: TreeDef) -> tuple[Any, ...] | None:
    """That of one of `checkify`'s exceptions, without its traceback. None for any other."""
    exception = treedef.unflatten([0] * treedef.num_leaves)
    if type(exception) not in _EXCEPTIONS.values():
        return None
    children, static = exception.tree_flatten()
    return (
        type(exception).__name__,
        children,
        (None, *static[1:]) if type(static) is tuple else None,
    )


def exception_structure(name: str, children: Any, static: Any) -> TreeDef:
    here = source_info_util.current().traceback  # `throw` needs one.
    static = here if static is None else (here, *static[1:])
    return jax.tree.structure(_EXCEPTIONS[name].tree_unflatten(static, children))


def error_of(metadata: Any, children: Sequence[Mapping[Any, Any]]) -> Any:
    """An `Error` from its three dicts, whose keys are plain."""
    effects = {
        key: _Effect(
            _EXCEPTIONS[key[0]], tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in payload)
        )
        for key, payload in children[2].items()
    }
    return Error.tree_unflatten(metadata, [{effects[k]: x for k, x in d.items()} for d in children])
