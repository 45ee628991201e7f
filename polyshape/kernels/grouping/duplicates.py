"""Finds the ops that may compute the same numbers, and so must round them in the same way.

The kernel and XLA differ in the last bit. That is harmless until one number is computed by both,
and is compared with itself:

    gates = sigmoid(logits)                        # large, so the kernel's
    least = sigmoid(top_k(logits, 2)[0][:, 1:])    # small, so XLA's
    chosen = gates >= least                        # two in each row under jax.jit

Arrays are put into *classes*. An op that only moves or picks elements, as `top_k` does, leaves them
in their class, and so does the way into or out of a call, a loop or a branch. Ops of one name on
operands of the same classes are *duplicates*, and their results are of one class again. That takes
in the copies that `recompute` makes. Too large a class costs a little speed, and is never wrong.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import programs, rewrites, view_rules
from polyshape.kernels.grouping.graph import Graph
from polyshape.lowering import compat
from polyshape.lowering.dims import Size, product
from polyshape.lowering.types import Array, Aval, DType, Equation, Jaxpr, Var

# Each result has the elements of the operand at its position.
_PAIRED = frozenset("sort optimization_barrier device_put".split())
# Each result has elements of the operands of its type.
_PICKING = (view_rules.RULES.keys() - {"reduce_sum"}) | frozenset(
    """
    approx_top_k clamp concatenate cummax cummin dynamic_slice dynamic_update_slice
    layout_constraint max min pad reduce_max reduce_min reduce_precision reduce_window_max
    reduce_window_min reshard rev scatter scatter-max scatter-min select_n sharding_constraint stack
    top_k
    """.split()
)
_COMMUTATIVE = ("add", "mul", "dot_general")
# Constants that begin with this many equal elements are of one class.
_SAMPLE = 64
_NUMBERS = (*programs.FLOATS, *programs.BYTES)
_SCALAR = jax.core.ShapedArray((), np.float32)


class _Op(NamedTuple):
    """An equation on classes. `var` is its result, if the kernel might round that differently."""

    name: str
    detail: Hashable
    operands: Sequence[int]
    result: int
    var: Var = None


def find_duplicates(graph: Graph) -> list[list[Var]]:
    """The results of each set of duplicates, in the graph and in all that it calls."""
    finder = _Finder(graph.capacities)
    finder.visit(graph, [finder.new() for _ in graph.flat.invars])
    sets = ([op.var for op in ops if op.var is not None] for ops in finder.sorted_ops())
    return [results for results in sets if len(results) > 1]


class _Finder:
    """A class is a number. Joined classes form a tree, whose root stands for all."""

    def __init__(self, capacities: Capacities) -> None:
        self._capacities = capacities
        self._parents: list[int] = []
        self._fills: set[int] = set()  # The scalars that do not depend on the arguments.
        self._literals: dict[int, Var] = {}
        self._ops: list[_Op] = []

    def new(self) -> int:
        self._parents.append(len(self._parents))
        return self._parents[-1]

    def _root(self, x: int) -> int:
        while (parent := self._parents[x]) != x:
            self._parents[x] = self._parents[parent]
            x = parent
        return x

    def _join(self, a: int, b: int) -> bool:
        """Returns whether they were apart."""
        low, high = sorted((self._root(a), self._root(b)))
        self._parents[high] = low
        return low != high

    def sorted_ops(self) -> list[list[_Op]]:
        """Joins the results of duplicates, until that makes no more duplicates."""
        while True:
            found: dict[Hashable, list[_Op]] = collections.defaultdict(list)
            has_joined = False
            for op in self._ops:
                operands = [*map(self._root, op.operands)]
                if op.name in _COMMUTATIVE:
                    operands.sort()
                alike = found[op.name, op.detail, *operands]
                alike.append(op)
                has_joined |= self._join(alike[0].result, op.result)
            if not has_joined:
                return list(found.values())

    def visit(self, body: Graph | Jaxpr, arguments: Sequence[int]) -> list[int]:
        """The classes of the results of a graph or a jaxpr."""
        if isinstance(body, Graph):
            jaxpr, constants, inner = body.flat, body.flat.constants, body.bodies
        else:
            jaxpr, values = compat.open_jaxpr(body)
            constants, inner = dict(zip(jaxpr.constvars, values, strict=True)), {}
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        env |= {v: self._constant(value, v.aval) for v, value in constants.items()}

        def read(atoms: Sequence[Var]) -> list[int]:
            return [env[x] if isinstance(x, core.Var) else self._literal(x) for x in atoms]

        for position, eqn in enumerate(jaxpr.eqns):
            operands, bodies = read(eqn.invars), inner.get(position)
            results = self._call(eqn, operands, bodies) or self._plain(eqn, operands)
            env.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _add(self, op: _Op, aval: Aval) -> int:
        if self._fills.issuperset(op.operands) and getattr(aval, "shape", None) == ():
            self._fills.add(op.result)
        self._ops.append(op)
        return op.result

    def _constant(self, value: Array, aval: Aval) -> int:
        is_known = aval.dtype in _NUMBERS and not isinstance(value, survey.Hole | jax.core.Tracer)
        sample = np.asarray(value, aval.dtype).flat[:_SAMPLE].tobytes() if is_known else None
        return self._add(_Op("constant", (aval.dtype, aval.shape, sample), (), self.new()), aval)

    def _literal(self, atom: Var) -> int:
        result = self._constant(atom.val, atom.aval)
        self._literals[result] = atom
        return result

    def _any_of(self, classes: Sequence[int]) -> int:
        """Fills, such as the 0 of a `relu`, are left out: they would join all classes."""
        if len(classes) > 1 and self._fills.issuperset(classes):
            return self._add(_Op("fills", None, classes, self.new()), _SCALAR)
        first, *rest = [x for x in classes if x not in self._fills] or classes
        for other in rest:
            self._join(first, other)
        return first

    def _call(
        self, eqn: Equation, operands: list[int], bodies: Sequence[Graph] | None
    ) -> list[int]:
        """The results of a call, a loop or a branch. Of any other op, none."""
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            results = (self.visit(each, operands[1:]) for each in bodies or params["branches"])
            return [*map(self._any_of, zip(*results, strict=True))]
        if name == "scan":
            body = bodies[0] if bodies else params["jaxpr"]
            return self._loop(body, operands, *compat.scan_counts(params, operands))
        if name == "while":
            body = bodies[0] if bodies else params["body_jaxpr"]
            start, fixed = params["cond_nconsts"], params["body_nconsts"]
            carry = self._loop(body, operands[start:], fixed, len(eqn.outvars))
            self.visit(params["cond_jaxpr"], operands[:start] + carry)
            return carry
        jaxprs = survey.subjaxprs(eqn)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.visit(params["jaxprs"].solve, own + operands[sum(lengths) :])
        if jaxprs and _takes_all(compat.open_jaxpr(jaxprs[0])[0], eqn):
            return self.visit(bodies[0] if bodies else jaxprs[0], operands)
        return []

    def _loop(self, body: Jaxpr, operands: list[int], start: int, count: int) -> list[int]:
        """`count` operands from `start` on are carried."""
        stop = start + count
        carry = [self._any_of([self.new(), x]) for x in operands[start:stop]]
        results = self.visit(body, operands[:start] + carry + operands[stop:])
        return [*map(self._any_of, zip(carry, results, strict=False)), *results[count:]]

    def _plain(self, eqn: Equation, operands: list[int]) -> list[int]:
        name = eqn.primitive.name
        if name in _PAIRED:
            return operands
        atoms = [self._literals.get(x, v) for x, v in zip(operands, eqn.invars, strict=True)]
        if (kept := rewrites.unchanged_operand(eqn, atoms)) is not None:
            return [operands[kept]]
        terms = self._terms(eqn)
        is_picking = name in _PICKING or (name == "reduce_sum" and terms == 1)
        if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
            name, operands = "mul", operands * 2
        elif name == "add_any":
            name = "add"
        elif name == "convert_element_type" and programs.widens(
            *map(_dtype, (*eqn.invars, *eqn.outvars))
        ):
            return operands
        results = []
        for var in eqn.outvars:
            dtype = _dtype(var)
            pairs = zip(operands, eqn.invars, strict=False)
            if is_picking and (sources := [x for x, v in pairs if _dtype(v) == dtype]):
                results.append(self._any_of(sources))
            else:
                rounded = var if programs.is_rounded(name) and dtype in programs.FLOATS else None
                op = _Op(name, (dtype, terms), operands, self.new(), rounded)
                results.append(self._add(op, var.aval))
        return results

    def _terms(self, eqn: Equation) -> Size | None:
        """How many terms a sum or a product adds up for each element."""
        if eqn.primitive.name == "reduce_window_sum":
            return product(self._capacities.shape(eqn.params["window_dimensions"]))
        if eqn.primitive.name == "conv_general_dilated":
            kernel = self._capacities.shape(eqn.invars[1].aval.shape)
            return product(kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
        if eqn.primitive.name == "reduce_sum":
            axes = eqn.params["axes"]
        elif eqn.primitive.name == "dot_general":
            axes = eqn.params["dimension_numbers"][0][0]
        else:
            return None
        return product(self._capacities.size(eqn.invars[0].aval.shape[axis]) for axis in axes)


def _dtype(atom: Var) -> DType:
    return getattr(atom.aval, "dtype", None)


def _takes_all(jaxpr: Jaxpr, eqn: Equation) -> bool:
    """Whether the op calls the jaxpr on its operands, unlike a reduction with its reducer."""
    counts = len(jaxpr.invars), len(jaxpr.outvars)
    return counts == (len(eqn.invars), len(eqn.outvars)) and "reduce" not in eqn.primitive.name
