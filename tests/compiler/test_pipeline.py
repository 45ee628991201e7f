"""The passes: what they dump, and which failures may lead to a fallback."""

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

import polyshape as ps
from polyshape.bucketing.site import RULES
from polyshape.compiler import batching, grouping, growth
from polyshape.kernels.grouping import groups
from polyshape.kernels.grouping.running import Buffers
from polyshape.lowering import site
from polyshape.tables import MAX_BYTES, Table
from tests import golden
from tests.harness import assert_same, floats

BUGS = [NameError, AttributeError, KeyError, TypeError, ValueError, AssertionError]


def raising(bug):
    def broken(*_, **__):
        raise bug("a slip of ours")

    return broken


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_mask_rule_surfaces(bug, monkeypatch):
    monkeypatch.setitem(RULES, "reduce_max", RULES["reduce_max"]._replace(fn=raising(bug)))
    with pytest.raises(bug, match="a slip of ours"):
        ps.export(jnp.max, floats(3), dynamic_axes=("n",), buckets=[8])
    with pytest.raises(bug, match="a slip of ours"):
        ps.jit(jnp.max, dynamic_axes=("n",))(floats(3))


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_refinement_rule_surfaces(bug, monkeypatch):
    monkeypatch.setitem(site.RULES, "stablehlo.tanh", raising(bug))
    with pytest.raises(bug, match="a slip of ours"):
        ps.export(jnp.tanh, floats(3), dynamic_axes=("n",))


@pytest.mark.parametrize(
    "place",
    [
        (groups, "_join"),
        (Buffers, "run"),
        (growth, "_growing_axes"),
        (batching, "_has_independent_rows"),
    ],
)
def test_a_bug_in_an_optional_pass_surfaces(place, monkeypatch):
    monkeypatch.setattr(*place, raising(NameError))
    with pytest.raises(NameError, match="a slip of ours"):
        golden.export_attention()


def test_a_wrong_call_in_an_optional_pass_surfaces(monkeypatch):
    monkeypatch.setattr(grouping.work, "count", None)
    with pytest.raises(TypeError, match="not callable"):
        golden.export_attention()


def test_the_program_is_dumped_after_each_pass(monkeypatch, tmp_path):
    def dumps():
        return {f.stem.rsplit("-")[-1]: f.read_text() for f in sorted(tmp_path.glob("*/*"))}

    monkeypatch.setenv("POLYSHAPE_DUMP", str(tmp_path / "dump"))
    assert_same(
        golden.export_attention()(floats(5, 3)), golden.attention(golden.MATRICES, floats(5, 3))
    )
    found = dumps()
    assert " ".join(found) == "trace refuse_callbacks group pack mask grow batch join slots lower"
    assert "select_n" not in found["trace"] and "select_n" in found["mask"]
    assert "// batched" not in found["grow"] and "// batched" in found["batch"]
    assert "kernel: " not in found["trace"] and "kernel: dot_general tanh" in found["group"]
    assert "stablehlo" not in found["batch"] and "stablehlo.tanh" in found["lower"]
    ps.jit(jnp.max, dynamic_axes=("n",))(floats(3))
    assert "f32[4]" in dumps()["mask"]


def test_a_dump_folder_that_cannot_be_made(monkeypatch):
    monkeypatch.setenv("POLYSHAPE_DUMP", __file__)
    with pytest.raises(ps.SpecError, match="POLYSHAPE_DUMP"):
        ps.export(jnp.max, floats(3), dynamic_axes=("n",))


def test_a_full_table_drops_only_its_oldest_entry():
    table = Table(3)
    assert [table.put(key, key.upper()) for key in "abcad"] == [[], [], [], [], ["B"]]
    assert list(table) == ["c", "a", "d"]
    assert table.put("e", "E", MAX_BYTES) == ["C"] and table.put("f", "F", 1) == ["A", "D", "E"]


def test_an_op_that_refuses_vmap_costs_only_the_batches():
    def double(x):
        return 2 * x

    primitive = jax.extend.core.Primitive("unbatchable")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(double, multiple_results=False))
    jax.interpreters.batching.primitive_batchers[primitive] = raising(RuntimeError)
    ps.register_padding(primitive, "...")
    model = ps.export(lambda x: primitive.bind(x), floats(2), dynamic_axes=("n",), buckets=[8])
    assert_same(model.map([(floats(3),), (floats(5),)]), [2 * floats(3), 2 * floats(5)])
    assert model.stats.compiles == 1
