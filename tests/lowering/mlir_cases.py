"""Dynamic modules written by hand, for ops that JAX does not emit.

A row is the body of `main(%x: f32[n, 3])`, which ends in `%y`; the type of `%y`; and the same
function in JAX.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

T = "tensor<?x3xf32>"
_N = f"%n = stablehlo.get_dimension_size %x, dim = 0 : ({T}) -> tensor<i32>\n"
_ONES = "%o = stablehlo.constant dense<1.0> : tensor<3xf32>\n"
_BN = "{epsilon = 0.5 : f32, feature_index = 1 : i64}"
_V = "tensor<3xf32>"


def _normalised(x):
    return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 0.5) + 1


def _ones_of_length(arithmetic):
    """A vector of ones whose length `%k` is computed from `%n`, `%a` = n - 10 and `%c` = 4."""
    return f"""{_N}
    %c = stablehlo.constant dense<4> : tensor<i32>
    %t = stablehlo.constant dense<10> : tensor<i32>
    %a = stablehlo.subtract %n, %t : tensor<i32>
    {arithmetic}
    %k = stablehlo.add %r, %t : tensor<i32>
    %s = stablehlo.reshape %k : (tensor<i32>) -> tensor<1xi32>
    %one = stablehlo.constant dense<1.0> : tensor<f32>
    %y = stablehlo.dynamic_broadcast_in_dim %one, %s, dims = [] : (tensor<f32>, tensor<1xi32>) -> tensor<?xf32>"""


def slice_from(first, second):
    """Two rows of `%x`. `%a`, from the op `first`, starts them; `%b`, from `second`, ends them."""
    pair, start = "tensor<2xi32>", "(tensor<i32>, tensor<i32>) -> tensor<i32>"
    rows = "".join(
        f"""%{v}0 = stablehlo.constant dense<0> : tensor<i32>
        %{v}1 = stablehlo.convert %x : ({T}) -> tensor<?x3xi32>
        %{v}2 = stablehlo.reduce(%{v}1 init: %{v}0) applies stablehlo.{op} across dimensions = [0, 1] : (tensor<?x3xi32>, tensor<i32>) -> tensor<i32>
        %{v}3 = stablehlo.constant dense<1> : tensor<i32>
        %{v}4 = "stablehlo.and"(%{v}2, %{v}3) : {start}
        %{v}5 = stablehlo.reshape %{v}4 : (tensor<i32>) -> tensor<1xi32>
        %{v} = stablehlo.pad %{v}5, %{v}0, low = [0], high = [1], interior = [0] : (tensor<1xi32>, tensor<i32>) -> {pair}
        """
        for v, op in (("a", first), ("b", second))
    )
    return f"""{rows}%s = stablehlo.constant dense<[2, 3]> : {pair}
        %o = stablehlo.constant dense<1> : {pair}
        %l = stablehlo.add %s, %b : {pair}
        %w = stablehlo.concatenate %x, %x, %x, dim = 0 : ({T}, {T}, {T}) -> {T}
        %y = stablehlo.real_dynamic_slice %w, %a, %l, %o : ({T}, {pair}, {pair}, {pair}) -> {T}"""


ROWS = {
    "slice_with_its_start_twice": (
        slice_from("add", "add"),
        T,
        lambda x: lax.dynamic_slice_in_dim(jnp.tile(x, (3, 1)), x.astype(int).sum() & 1, 2),
    ),
    "truncating_divide": (
        _ones_of_length("%r = stablehlo.divide %a, %c : tensor<i32>"),
        "tensor<?xf32>",
        lambda x: jnp.ones(10 + int((len(x) - 10) / 4)),
    ),
    "truncating_remainder": (
        _ones_of_length("%r = stablehlo.remainder %a, %c : tensor<i32>"),
        "tensor<?xf32>",
        lambda x: jnp.ones(10 + int(np.fmod(len(x) - 10, 4))),
    ),
    "absolute": (
        _ones_of_length("%r = stablehlo.abs %a : tensor<i32>"),
        "tensor<?xf32>",
        lambda x: jnp.ones(10 + abs(len(x) - 10)),
    ),
    "dot": (
        f"{_ONES}%y = stablehlo.dot %x, %o : ({T}, {_V}) -> tensor<?xf32>",
        "tensor<?xf32>",
        lambda x: x.sum(1),
    ),
    "einsum": (
        f'%y = stablehlo.einsum %x, %x, config = "ab,cb->ac" : ({T}, {T}) -> tensor<?x?xf32>',
        "tensor<?x?xf32>",
        lambda x: x @ x.T,
    ),
    "index_select": (
        f"""%i = stablehlo.constant dense<[2, 0]> : tensor<2xi32>
        %y = "stablehlo.torch_index_select"(%x, %i) {{dim = 1 : i64, batch_dims = 0 : i64}}
            : ({T}, tensor<2xi32>) -> tensor<?x2xf32>""",
        "tensor<?x2xf32>",
        lambda x: x[:, ::-2],
    ),
    "broadcast": (
        f"%y = stablehlo.broadcast %x, sizes = [2] : ({T}) -> tensor<2x?x3xf32>",
        "tensor<2x?x3xf32>",
        lambda x: jnp.stack([x, x]),
    ),
    "map": (
        f""""%y = "stablehlo.map"(%x) ({{ ^bb0(%a: tensor<f32>):
        %b = stablehlo.negate %a : tensor<f32>
        stablehlo.return %b : tensor<f32> }}) {{dimensions = array<i64: 0, 1>}} : ({T}) -> {T}"""[
            1:
        ],
        T,
        lambda x: -x,
    ),
    "if": (
        f"""{_N}%c = stablehlo.constant dense<4> : tensor<i32>
        %p = stablehlo.compare GT, %n, %c : (tensor<i32>, tensor<i32>) -> tensor<i1>
        %y = "stablehlo.if"(%p) ({{ stablehlo.return %x : {T} }}, {{
        %m = stablehlo.negate %x : {T}
        stablehlo.return %m : {T} }}) : (tensor<i1>) -> {T}""",
        T,
        lambda x: x if len(x) > 4 else -x,
    ),
    "batch_norm_inference": (
        f'{_ONES}%y = "stablehlo.batch_norm_inference"(%x, %o, %o, %o, %o) {_BN} : ({T}, {_V}, {_V}, {_V}, {_V}) -> {T}',
        T,
        lambda x: (x - 1) / 1.5**0.5 + 1,
    ),
    "batch_norm_training": (
        f'{_ONES}%y, %m, %v = "stablehlo.batch_norm_training"(%x, %o, %o) {_BN} : ({T}, {_V}, {_V}) -> ({T}, {_V}, {_V})',
        T,
        _normalised,
    ),
    "batch_norm_grad": (
        f'{_ONES}%g, %s, %y = "stablehlo.batch_norm_grad"(%x, %o, %o, %o, %x) {_BN} : ({T}, {_V}, {_V}, {_V}, {T}) -> ({T}, {_V}, {_V})',
        _V,
        lambda x: x.sum(0),
    ),
    "cholesky": (
        f"""%a = stablehlo.abs %x : {T}
        {_N}%r = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
        %c = stablehlo.constant dense<[3, 1, 1]> : tensor<3xi32>
        %s = stablehlo.concatenate %r, %c, dim = 0 : (tensor<1xi32>, tensor<3xi32>) -> tensor<4xi32>
        %b = stablehlo.dynamic_reshape %a, %s : ({T}, tensor<4xi32>) -> tensor<?x3x1x1xf32>
        %y = stablehlo.cholesky %b, lower = true : tensor<?x3x1x1xf32>""",
        "tensor<?x3x1x1xf32>",
        lambda x: jnp.sqrt(abs(x))[..., None, None],
    ),
    "rng": (
        f"""{_N}%w = stablehlo.convert %n : (tensor<i32>) -> tensor<i64>
        %s = stablehlo.reshape %w : (tensor<i64>) -> tensor<1xi64>
        %a = stablehlo.constant dense<5> : tensor<i32>
        %b = stablehlo.constant dense<6> : tensor<i32>
        %y = stablehlo.rng %a, %b, %s, distribution = UNIFORM : (tensor<i32>, tensor<i32>, tensor<1xi64>) -> tensor<?xi32>""",
        "tensor<?xi32>",
        lambda x: jnp.full(len(x), 5, np.int32),
    ),
    "set_dimension_size": (
        f"""{_N}%o = stablehlo.constant dense<2.0> : tensor<16xf32>
        %y = stablehlo.set_dimension_size %o, %n, dim = 0 : (tensor<16xf32>, tensor<i32>) -> tensor<?xf32, #stablehlo.bounds<16>>""",
        "tensor<?xf32, #stablehlo.bounds<16>>",
        lambda x: jnp.full(len(x), 2, np.float32),
    ),
    "tokens_and_ids": (
        f"""%t = stablehlo.create_token : !stablehlo.token
        %u = stablehlo.after_all %t : !stablehlo.token
        %p = stablehlo.partition_id : tensor<ui32>
        %r = stablehlo.replica_id : tensor<ui32>
        %y, %w = stablehlo.optimization_barrier %x, %u : {T}, !stablehlo.token""",
        T,
        lambda x: x,
    ),
    "chlo_top_k": (
        f"%y, %i = chlo.top_k(%x, k = 2) : {T} -> (tensor<?x2xf32>, tensor<?x2xi32>)",
        "tensor<?x2xf32>",
        lambda x: lax.top_k(x, 2)[0],
    ),
    "legacy_top_k": (
        f"%y, %i = stablehlo.custom_call @mhlo.topk(%x) {{mhlo.attributes = {{k = 2 : i64}}, mhlo.version = 1 : i64}} : ({T}) -> (tensor<?x2xf32>, tensor<?x2xi32>)",
        "tensor<?x2xf32>",
        lambda x: lax.top_k(x, 2)[0],
    ),
    "legacy_erf": (
        f"%y = stablehlo.custom_call @mhlo.erf(%x) {{mhlo.attributes = {{}}, mhlo.version = 1 : i64}} : ({T}) -> {T}",
        T,
        lax.erf,
    ),
    "legacy_sharding": (
        f'%y = stablehlo.custom_call @Sharding(%x) {{mhlo.sharding = "{{replicated}}"}} : ({T}) -> {T}',
        T,
        lambda x: x,
    ),
    "fft_of_dynamic_length": (
        f"""%l = stablehlo.constant dense<3> : tensor<1xi32>
        %y = stablehlo.custom_call @polyshape.fft(%x, %l) {{backend_config = "RFFT"}} : ({T}, tensor<1xi32>) -> tensor<?x2xcomplex<f32>>""",
        "tensor<?x2xcomplex<f32>>",
        jnp.fft.rfft,
    ),
    "chlo_erf": (f"%y = chlo.erf %x : {T} -> {T}", T, jax.scipy.special.erf),
}


def module_text(body, result, argument=T):
    return f"module {{ func.func public @main(%x: {argument}) -> {result} {{\n{body}\nreturn %y : {result} }} }}"
