"""Layers in JAX and as ONNX nodes, so that one description of a model gives both.

Weights have PyTorch's names and shapes. ONNX gets the nodes that PyTorch's exporter writes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Params = dict[str, Any]
EPSILON = 1e-5


class InJax:
    """Plain JAX code, with no masks. `is_first` says where the channels of a picture are."""

    def __init__(self, params: Params, is_first: bool) -> None:
        self.params, self._axis = params, 1 if is_first else -1

    def _channels(self, name: str, x: Any) -> Any:
        return self.params[name].reshape(-1, *[1] * (x.ndim - 2 if self._axis == 1 else 0))

    def conv(self, name: str, x: Any, stride: int, pads: Sequence[int], groups: int = 1) -> Any:
        space = "HW"[: x.ndim - 2]
        layout = f"NC{space}" if self._axis == 1 else f"N{space}C"
        numbers, w = (layout, f"OI{space}", layout), self.params[f"{name}.weight"]
        y = lax.conv_general_dilated(
            x, w, [stride] * len(space), [pads] * len(space), None, None, numbers, groups
        )
        return y + self._channels(f"{name}.bias", y) if f"{name}.bias" in self.params else y

    def batch_norm(self, name: str, x: Any) -> Any:
        keys = "weight", "bias", "running_mean", "running_var"
        weight, bias, mean, variance = (self._channels(f"{name}.{key}", x) for key in keys)
        return (x - mean) * (weight * lax.rsqrt(variance + EPSILON)) + bias

    def norm_over_time(self, name: str, x: Any) -> Any:
        x = jax.nn.standardize(x, 2 if self._axis == 1 else 1, epsilon=EPSILON)
        return x * self._channels(f"{name}.weight", x) + self._channels(f"{name}.bias", x)

    def layer_norm(self, name: str, x: Any) -> Any:
        x = jax.nn.standardize(x, epsilon=EPSILON)
        return x * self.params[f"{name}.weight"] + self.params[f"{name}.bias"]

    def dense(self, name: str, x: Any) -> Any:
        return x @ self.params[f"{name}.weight"].T + self.params[f"{name}.bias"]

    def max_pool(self, x: Any) -> Any:
        def spatial(value: Any, other: Any) -> list[Any]:
            return [other, other, value, value] if self._axis == 1 else [other, value, value, other]

        pads = spatial((1, 1), (0, 0))
        return lax.reduce_window(x, -np.inf, lax.max, spatial(3, 1), spatial(2, 1), pads)

    def average(self, x: Any) -> Any:
        return x.mean((2, 3) if self._axis == 1 else (1, 2))

    def swapped(self, x: Any) -> Any:
        """Between the layout of a convolution and that of a transformer."""
        return x.mT if self._axis == 1 else x

    def attention(self, q: Any, k: Any, v: Any, heads: int) -> Any:
        parts = (x.reshape(*q.shape[:2], heads, -1) for x in (q, k, v))
        return jax.nn.dot_product_attention(*parts).reshape(q.shape)

    def gelu(self, x: Any) -> Any:
        return jax.nn.gelu(x, approximate=False)

    add, relu, relu6 = map(staticmethod, (jnp.add, jax.nn.relu, jax.nn.relu6))


class InOnnx:
    """Builds a graph with the channels first. A value is its name."""

    def __init__(self, params: Params) -> None:
        self.params = params
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def session(self, model: Callable[..., Any], shape: Sequence[int | str]) -> Callable[..., Any]:
        import onnxruntime
        from onnx import TensorProto, helper

        pairs = ("x", shape), (model(self, "x"), None)
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, s)] for name, s in pairs]
        graph = helper.make_graph(self._nodes, "model", *ends, self._constants)
        made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        options = onnxruntime.SessionOptions()
        # Between runs its threads would go on spinning, on the cores that the other side needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(made.SerializeToString(), options)
        return lambda x: session.run(None, {"x": x})[0]

    def _node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        names = []
        for x in inputs:
            if not isinstance(x, str):
                self._constants.append(numpy_helper.from_array(x, f"c{len(self._constants)}"))
            names.append(x if isinstance(x, str) else self._constants[-1].name)
        self._nodes.append(helper.make_node(op, names, [f"v{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])

    def _own(self, name: str, *more: str) -> list[Any]:
        keys = (f"{name}.{key}" for key in ("weight", "bias", *more))
        return [self.params[key] for key in keys if key in self.params]

    def conv(self, name: str, x: str, stride: int, pads: Sequence[int], groups: int = 1) -> str:
        rank = self._own(name)[0].ndim - 2
        window = {"strides": [stride] * rank, "pads": np.repeat(pads, rank).tolist()}
        return self._node("Conv", x, *self._own(name), group=groups, **window)

    def batch_norm(self, name: str, x: str) -> str:
        return self._node("BatchNormalization", x, *self._own(name, "running_mean", "running_var"))

    def norm_over_time(self, name: str, x: str) -> str:
        return self._node("InstanceNormalization", x, *self._own(name))

    def layer_norm(self, name: str, x: str) -> str:
        return self._node("LayerNormalization", x, *self._own(name))

    def dense(self, name: str, x: str) -> str:
        weight, bias = self._own(name)
        return self._node("Add", self._node("MatMul", x, weight.T), bias)

    def max_pool(self, x: str) -> str:
        return self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def average(self, x: str) -> str:
        return self._node("Flatten", self._node("GlobalAveragePool", x))

    def swapped(self, x: str) -> str:
        return self._node("Transpose", x, perm=[0, 2, 1])

    def attention(self, q: str, k: str, v: str, heads: int) -> str:
        def split(x: str, *order: int) -> str:
            x = self._node("Reshape", x, np.int64([0, 0, heads, -1]))
            return self._node("Transpose", x, perm=order)

        scores = self._node("MatMul", split(q, 0, 2, 1, 3), split(k, 0, 2, 3, 1))
        weights = self._node("Softmax", self._node("Mul", scores, np.array(64**-0.5, "f")))
        mixed = self._node("MatMul", weights, split(v, 0, 2, 1, 3))
        mixed = self._node("Transpose", mixed, perm=[0, 2, 1, 3])
        return self._node("Reshape", mixed, np.int64([0, 0, -1]))

    def gelu(self, x: str) -> str:
        return self._node("Gelu", x)

    def add(self, x: str, y: str) -> str:
        return self._node("Add", x, y)

    def relu(self, x: str) -> str:
        return self._node("Relu", x)

    def relu6(self, x: str) -> str:
        return self._node("Clip", x, np.array(0, "f"), np.array(6, "f"))
