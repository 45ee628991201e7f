from polyshape.bucketing.rules import FALLBACKS
from polyshape.bucketing.site import RULES
from tests.bucketing import coverage_table
from tests.harness import run_python

LIST_PRIMITIVES = """
import gc, jax, jax.extend, jax.scipy.linalg, jax.scipy.special, jax.experimental.checkify
print(*{p.name for p in gc.get_objects() if isinstance(p, jax.extend.core.Primitive)})
"""


def test_every_primitive_of_the_installed_jax_is_accounted_for():
    installed = set(run_python("-c", LIST_PRIMITIVES).split())
    assert len(installed) > 200
    assert installed - RULES.keys() - FALLBACKS.keys() == set()
    assert RULES.keys() & FALLBACKS.keys() == set()


def test_the_docs_table_is_current():
    assert coverage_table.PAGE.read_text() == coverage_table.render()
