"""JAX's public functions: each comparison of sizes in them is classified, and each answer right."""

import pytest

from polyshape.frontend.symbolic import sites
from polyshape.lowering import compat
from tests import sweep

PARTS = 12
# The functions of JAX, of any supported version, whose comparisons are meant to be guards. One
# that is new belongs here or, with its reason, in `lowering/compat/comparisons.py`.
GUARDS = set(
    """
    """.split()
)
# Calls that fail the check, and so are retraced.
RETRACED = set()


def swept(part, runs):
    found = sweep.Findings(runs)
    for name in sweep.names()[part::PARTS]:
        found.sweep(name)
    assert found.calls > 100
    return found


def unclassified(found):
    known = {None, *compat.HARMLESS, *GUARDS}
    return {site: sorted(users) for site, users in found.sites.items() if site not in known}


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_all_comparisons_are_classified(part):
    found = swept(part, runs=False)
    assert not unclassified(found)
    assert found.retraced.keys() <= RETRACED, found.retraced


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_all_answers_are_those_of_jax_jit(part):
    assert not swept(part, runs=True).faults


def test_the_sweep_notices_a_new_comparison_and_a_wrong_classification(monkeypatch):
    site = "numpy.lax_numpy:packbits"
    monkeypatch.setattr(f"{__name__}.GUARDS", GUARDS - {site})
    found = sweep.Findings(runs=False)
    found.sweep("numpy.packbits")
    assert unclassified(found) == {site: ["numpy.packbits"]}

    monkeypatch.setattr(sites.compat, "HARMLESS", compat.HARMLESS | {site})
    found = sweep.Findings(runs=True)
    found.examine("numpy.packbits(b)", sweep.function("numpy.packbits(b)"))
    assert "at (8, 2)" in found.faults[0]


@pytest.mark.sweep
def test_the_calls_listed_for_comparisons_are_ones_that_jax_takes():
    names = set(sweep.names())
    assert [call for call in sweep.OTHER_CALLS if call.partition("(")[0] not in names] == []
    assert [c for c in sweep.OTHER_CALLS if not sweep.takes_some_sizes(sweep.function(c))] == []
