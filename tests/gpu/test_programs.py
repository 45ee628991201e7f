"""XLA's optimised program for an H100, beside that of `jax.jit` at the bucket's size."""

import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.gpu_programs import WORKLOADS, contents, floats, jitted

pytestmark = pytest.mark.gpu_compile


def test_the_reader_sees_what_it_is_asked_to_count():
    def fn(x, image, n):
        x = lax.cond(n > 0, jnp.sin, lambda x: jnp.dot(x, x, precision="highest"), x @ x)
        x = lax.fori_loop(0, 9, lambda _, x: jnp.dot(x, x, precision="BF16_BF16_F32"), x)
        x = lax.fori_loop(0, n, lambda _, x: jnp.cos(x), x)
        return x, lax.conv(image, image, (1, 1), "SAME")

    compiled = jitted(fn, (floats(256, 256), floats(8, 8, 8, 8), np.int32(1)))
    found = contents(compiled)
    assert {precision for _, precision in found.products} == {
        "default",
        "highest",
        "dot_bf16_bf16_f32",
    }
    assert found.convolutions == {("f32", "default"): 1}
    assert (found.conditionals, found.loops, found.waiting_loops) == (1, 2, 1)
    # JAX lowers no transfer for such a device.
    sent = "  %o = token[] outfeed(%x, %t)\n  %c = (f32[8]{0:S(5)}, f32[8], u32[]) copy-start(%x)"
    with mock.patch.object(type(compiled), "as_text", lambda _: sent):
        assert (found.transfers, contents(compiled).transfers) == (0, 2)


def assert_adds_nothing(ours, theirs):
    assert ours.products == theirs.products and ours.products
    assert ours.convolutions == theirs.convolutions
    assert (ours.conditionals, ours.waiting_loops, ours.transfers) == (0, 0, 0)
    assert ours.loops == theirs.loops


@pytest.mark.parametrize("name", WORKLOADS)
def test_padding_adds_no_branch_transfer_loop_or_product(name):
    assert_adds_nothing(*map(contents, WORKLOADS[name].compiled()))


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=() if i == j else pytest.mark.gpu_long)
        for i, name in enumerate(WORKLOADS)
        for j, precision in enumerate(["BF16_BF16_F32", "highest"])
        if j or "convolutions" not in name  # They take no algorithm.
    ],
)
def test_each_product_keeps_the_precision_that_was_asked_for(name, precision):
    with jax.default_matmul_precision(precision):
        ours, theirs = map(contents, WORKLOADS[name].compiled())
    assert_adds_nothing(ours, theirs)
    assert all(precision.lower() in kind[1] for kind in ours.products + ours.convolutions)


def test_a_decode_step_updates_its_cache_in_place():
    workload = WORKLOADS["decode step"]
    ours, _ = workload.compiled()
    arrays = [
        math.prod((*x.shape[:2], 1024, x.shape[3])) * 4 for x in jax.tree.leaves(workload.args[2])
    ]
    memory = ours.memory_analysis()
    assert memory.alias_size_in_bytes == sum(arrays)
    assert memory.temp_size_in_bytes < min(arrays) / 8
    entry = ours.as_text().partition("\nENTRY")[2]
    makers = re.findall(
        r"%([a-z_]+)\S* = f32\[16,4,1024,64\]\S* (?!parameter|bitcast|get-tuple)", entry
    )
    assert makers and all("dynamic_update_slice" in name for name in makers)
