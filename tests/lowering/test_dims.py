"""The dimension algebra, against brute force."""

import itertools
import operator
import random

import pytest

import polyshape as ps
from polyshape.frontend.search import uncovered
from polyshape.lowering import dims
from polyshape.lowering.dims import Bounds, Condition, Undetermined, evaluate, parse, solve, var

RANGES = {"a": (1, 9), "b": (0, 5), "c": (2, 4)}
POINTS = [
    dict(zip(RANGES, values, strict=True))
    for values in itertools.product(*(range(low, high + 1) for low, high in RANGES.values()))
]
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


def expression(rng, depth=4):
    """Random text, and a function that computes it in plain Python."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice(["a", "a", "b", "c", rng.randint(-4, 9)])
        return f"({leaf})", lambda point: point.get(leaf, leaf)
    name = rng.choice([*OPERATORS, "//", "%", "+", "-", "max", "min"])
    left, f = expression(rng, depth - 1)
    right, g = expression(rng, depth - 1)
    if name in ("//", "%") and rng.random() < 0.8:
        divisor = rng.choice([2, 2, 3, 4, 8, -2])
        right, g = f"({divisor})", lambda point: divisor
    fn = OPERATORS.get(name) or {"max": max, "min": min}[name]
    text = f"({left} {name} {right})" if name in OPERATORS else f"{name}({left}, {right})"
    return text, lambda point: fn(f(point), g(point))


def expressions(seed, count):
    """Sizes with their value at each point; none that divides by zero."""
    rng = random.Random(seed)
    while count:
        text, fn = expression(rng)
        try:
            values = [fn(point) for point in POINTS]
        except ZeroDivisionError:
            continue
        count -= 1
        yield parse(text), values


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value_and_text_round_trips(seed):
    for size, values in expressions(seed, 150):
        assert [evaluate(size, point) for point in POINTS] == values, size
        assert parse(str(size)) == size
        partial = dims.substitute(size, {"a": 3})
        assert all(
            evaluate(partial, p) == v for p, v in zip(POINTS, values, strict=True) if p["a"] == 3
        )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.long
def test_bounds_contain_every_value(seed):
    numeric = Bounds(RANGES)
    capacity = Bounds(RANGES, {name: (low, var(name)) for name, (low, _) in RANGES.items()})
    for size, values in expressions(100 + seed, 150):
        low, high = numeric.range(size)
        assert low <= min(values) and max(values) <= high, size
        assert [evaluate(numeric.simplified(size), point) for point in POINTS] == values, size
        for top in POINTS[::23]:
            inside = [
                v for p, v in zip(POINTS, values, strict=True) if all(p[n] <= top[n] for n in p)
            ]
            low, high = (evaluate(end, top) for end in capacity.interval(size))
            assert low <= min(inside) and max(inside) <= high, (size, top)


LAYERS = [
    "max((x - {i}) // {k} + 1, 0)",
    "min(x, {i} + 3)",
    "max(x - 1, 0) - min(x, {i})",
    "x - max(x - {i}, 0)",
    "-(-x // {k}) * 3",
    "x + -x % {k}",
    "x - x // {k} + {i}",
]


def layered(rng):
    """A size as layers make it, with its value at each point."""
    size = var("a")
    values = [point["a"] for point in POINTS]
    for _ in range(rng.randint(2, 6)):
        layer = rng.choice(LAYERS).format(i=rng.randint(0, 4), k=rng.choice([2, 2, 3]))
        size = dims.substitute(parse(layer), {"x": size})
        after = {x: eval(layer, {"x": x}) for x in set(values)}
        values = [after[x] for x in values]
    return size, values


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=pytest.mark.long) for i in (1, 2, 3))])
@pytest.mark.long
def test_bounds_and_simpler_forms_hold_wherever_the_facts_do(seed):
    rng = random.Random(seed)
    for gap, gaps in expressions(500 + seed, 12):
        least = sorted(gaps)[len(gaps) // 3]
        fact, within = gap - least, [i for i, value in enumerate(gaps) if value >= least]
        bounds = Bounds(RANGES, facts=[fact])
        sizes = [*expressions(rng.random(), 5), *(layered(rng) for _ in range(5))]
        sizes += [(size + gap, [*map(operator.add, values, gaps)]) for size, values in sizes[::3]]
        for size, values in sizes:
            expected = [values[i] for i in within]
            low, high = bounds.range(size)
            assert low <= min(expected) and max(expected) <= high, (size, fact)
            condition = Condition.of(size, rng.choice([">=", "<=", "=="]), rng.choice(expected))
            truths = {condition.holds(POINTS[i]) for i in within}
            assert bounds.decide(condition) is None or {bounds.decide(condition)} == truths
            simple = bounds.simplified(size)
            assert [evaluate(simple, POINTS[i]) for i in within] == expected, (size, fact)


@pytest.mark.parametrize(
    ("claim", "facts"),
    [
        ("2 * max(-(-(n - 9) // 2), 0) >= max(n - 9, 0)", []),
        ("n - n % 8 == 8 * (n // 8)", []),
        ("n >= m * (n // m)", []),
        ("n % m < m", []),
        ("n * m >= n * m // 2", []),
        ("min(n, m) + max(n, m) == n + m", []),
        ("max(n - 2, 0) < n", []),
        ("3 * -(-n // 3) - (n + 4) // 6 >= 2", []),
        ("min(n, 7) - n // 2 <= 4", []),
        ("n >= k", ["n - m", "m - k"]),
        ("n >= 2 * m", ["n // 2 - m"]),
        ("n * m <= 10000", ["101 - n - m"]),
    ],
)
def test_what_is_proven(claim, facts):
    bounds = Bounds(dict.fromkeys("nmk", (1, dims.INT32_MAX)), facts=[*map(parse, facts)])
    condition = dims.parse_condition(claim)
    assert bounds.decide(condition) is True
    assert bounds.decide(condition.negated()) is False


@pytest.mark.parametrize(
    "layer",
    [
        "max((x - 3) // 2 + 1, 0)",
        "max(x - 2, 0)",
        "-(-x // 2)",
        "(x + -x % 2) // 2",
        "max(max(x - 1, 0) - min(x, 1), 0)",
        "min(max(x - 1, 0), 900)",
    ],
)
def test_a_size_stays_short_through_many_layers(layer):
    bounds, size = Bounds({"n": (1, dims.INT32_MAX)}), var("n")
    for _ in range(20):
        size = bounds.simplified(dims.substitute(parse(layer), {"x": size}))
    assert len(str(size)) < 50, size


@pytest.mark.parametrize("seed", range(2))
def test_direction_is_never_wrong(seed):
    for size, _ in expressions(200 + seed, 200):
        sign = dims.direction(size, "a")
        steps = (evaluate(size, p | {"a": p["a"] + 1}) - evaluate(size, p) for p in POINTS)
        assert sign is None or all(step * sign >= 0 and (sign or not step) for step in steps), size


@pytest.mark.parametrize("seed", range(2))
def test_solving_finds_exactly_the_solutions(seed):
    rng, found = random.Random(seed), list(expressions(300 + seed, 120))
    for triple in zip(found[::3], found[1::3], found[2::3], strict=True):
        at, shift = rng.randrange(len(POINTS)), rng.random() < 0.2
        conditions = [Condition.of(size, "==", values[at] + shift) for size, values in triple]
        expected = [
            p for i, p in enumerate(POINTS) if all(v[i] == v[at] + shift for _, v in triple)
        ]
        if len(expected) > 1:
            with pytest.raises(Undetermined) as caught:
                solve(conditions, RANGES)
            assert all(example in expected for example in caught.value.examples)
        else:
            assert solve(conditions, RANGES) == next(iter(expected), None)


def test_conditions_negate_and_round_trip():
    for (size, values), op in zip(
        expressions(400, 120), itertools.cycle(["ge", "gt", "le", "lt", "eq", "ne"])
    ):
        text = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!="}[op]
        condition = Condition.of(size, text, 2)
        again = dims.parse_condition(str(condition))
        for point, value in zip(POINTS[::7], values[::7], strict=True):
            truth = getattr(operator, op)(value, 2)
            assert (
                condition.holds(point)
                == again.holds(point)
                == truth
                != condition.negated().holds(point)
            )


@pytest.mark.parametrize(
    ("text", "capacity"),
    [
        ("n - m", 15),
        ("n % 8", 7),
        ("n + -n % 8", 23),
        ("-(-n // 2)", 8),
        ("n - n // 2", 8),
        ("max(2 * -(-n // 2) - n - 1, 0)", 0),
    ],
)
def test_capacities_are_tight(text, capacity):
    ranges = {"n": (1, 10**6), "m": (1, 10**6)}
    bounds = Bounds(ranges, {name: (1, var(name)) for name in ranges})
    assert evaluate(bounds.interval(parse(text))[1], {"n": 16, "m": 16}) == capacity


@pytest.mark.parametrize(
    "text",
    [
        "",
        "n +",
        "n / 2",
        "1.5",
        "f(n)",
        "__import__('os')",
        "n.real",
        "n ** m",
        "n // 0",
        "max(n)",
        "n # c",
        "'n'",
        "9**9**9",
        "(a+b+c+d+e+f+g)^40",
        "(" * 5000,
    ],
)
def test_bad_text_is_refused(text):
    with pytest.raises(ps.SpecError):
        parse(text)


def test_any_identifier_is_a_name():
    assert evaluate(parse("2*in + lambda^2 - größe"), {"in": 1, "lambda": 3, "größe": 4}) == 7


@pytest.mark.parametrize(
    "hidden",
    ["n == 100000", "n % 96 == 77", "n*m == 391", "n == 2*m + 1", "n // 1000 == 5", "n*n == 10201"],
)
def test_the_search_finds_rare_sizes(hidden):
    condition = dims.parse_condition(hidden)
    limits = {name: ps.Dim(name) for name in "nm"}
    assert condition.holds(uncovered(limits, [[condition.negated()]]))
    assert uncovered(limits, [[condition.negated()], [condition]]) is None
