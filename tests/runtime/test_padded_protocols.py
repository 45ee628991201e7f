"""Python's built-in functions give for a `Padded` what they give for its real elements in NumPy."""

import operator
import warnings

import numpy as np
import pytest

import polyshape as ps
from tests.harness import floats

USES = {
    "bool": bool,
    "len": len,
    "iter": list,
    "reversed": lambda a: list(reversed(a)),
    "any": any,
    "int": int,
    "float": float,
    "complex": complex,
    "index": operator.index,
    "hash": hash,
    "contains zero": lambda a: 0 in a,
    "contains padding": lambda a: 7 in a,
    "equal": lambda a: a == 0,
    "unequal": lambda a: a != 0,
    "equal to itself": lambda a: operator.eq(a, a),
}


def outcome(use, array):
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            result = use(array)
    except (TypeError, ValueError) as error:
        return type(error)
    return type(result), np.asarray(result).tolist()


@pytest.mark.parametrize("use", USES)
def test_a_protocol_follows_numpy(use):
    for shape in (), (0,), (1,), (3,), (1, 1), (2, 3), (2, 0):
        for value in np.int32(0), np.int32(2), np.float32(0.5), np.False_:
            real = np.full(shape, value)
            data = np.full([4] * len(shape), 7, value.dtype)
            data[(..., *map(slice, shape))] = real
            assert outcome(USES[use], ps.Padded(data, shape)) == outcome(USES[use], real), shape


def test_truth_of_a_padded_result():
    model = ps.export(lambda x: x > 5, floats(5), dynamic_axes=("n",), buckets=[8])
    assert not model.padded(np.float32([1])) and model.padded(np.float32([6]))
    with pytest.raises(ValueError, match="ambiguous"):
        bool(model.padded(floats(3)))
    assert model.stats.compiles == 1
