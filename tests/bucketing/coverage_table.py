"""Writes docs/coverage.md from the mask rules: `python -m tests.bucketing.coverage_table`."""

import collections

import polyshape  # noqa: F401  Registers the rules.
from polyshape.bucketing.rules import FALLBACKS
from polyshape.bucketing.site import RULES
from tests.harness import ROOT

PAGE = ROOT / "docs" / "coverage.md"


def _rows(entries):
    groups = collections.defaultdict(list)
    for name, text in sorted(entries.items()):
        groups[text].append(f"`{name}`")
    return "\n".join(f"| {text} | {', '.join(names)} |" for text, names in sorted(groups.items()))


def render():
    return f"""# Primitive coverage

Generated from the rules by `python -m tests.bucketing.coverage_table`. It covers the primitives
of all supported JAX versions. A primitive that is not listed is padded through its lowering, if
that is JAX code. Otherwise it falls back too; it is never run on padding.
For a few [special values](strategies.md#special-values), `jax.jit` itself has no one answer.

## With a mask rule

| Falls back for | Primitives |
|---|---|
{_rows({name: rule.limit or "(nothing)" for name, rule in RULES.items()})}

## Without one

| Because it | Primitives |
|---|---|
{_rows(FALLBACKS)}
"""


if __name__ == "__main__":
    PAGE.write_text(render())
