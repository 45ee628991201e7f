"""What the kernels take of a function, and what they leave to XLA."""

import contextlib
from unittest import mock

import numpy as np

from polyshape._model import method_of
from polyshape.kernels.grouping import work
from polyshape.kernels.grouping.schedule import Call


def variant_of(model):
    return method_of(model).package.variants[0]


@contextlib.contextmanager
def schedules():
    """Lists those that are made meanwhile."""
    made, make = [], work.worthwhile_schedule

    def noting(*args):
        made.append(make(*args))
        return made[-1]

    with mock.patch.object(work, "worthwhile_schedule", noting):
        yield made


def steps_of(schedule):
    for step in schedule.steps:
        if not isinstance(step, Call) and step.bodies:
            yield from (inner for body in step.bodies for inner in steps_of(body))
        else:
            yield step


def left_to_xla(schedule):
    return [step.eqn for step in steps_of(schedule) if not isinstance(step, Call)]


def whole(*shape, dtype=np.float32, most=3, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    least = 0 if dtype == np.uint8 else -most
    return np.random.default_rng([seed, *shape]).integers(least, most + 1, shape).astype(dtype)


def has_all_products(model):
    """Whether the kernels take each product and each convolution."""
    explanation = model.explain()
    left = [op for op in explanation.left_to_xla if op.startswith(("dot_general", "conv_general"))]
    return explanation.kernel_share > 0 and not left
