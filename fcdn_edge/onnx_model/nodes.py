"""The nodes, initializers and outputs of a graph, and the nodes that follow the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 17
IR_VERSION = 8


class NodeBuilder:
    """Accumulates the nodes, initializers and outputs of one graph.

    Nodes and initializers are numbered in the order of their creation, so reordering calls changes
    the exported file.
    """

    def __init__(self, float_type: type[np.floating[Any]]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self._float_type = float_type
        self._onnx_float_type = helper.np_dtype_to_tensor_dtype(np.dtype(float_type))
        self._scope = "input"  # the prefix of new names

    def build_model(self, graph_name: str, image: onnx.ValueInfoProto) -> onnx.ModelProto:
        """Return the model of the added nodes, whose input is `image`."""
        return helper.make_model(
            helper.make_graph(self.nodes, graph_name, [image], self.outputs, self.initializers),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="fcdn-edge",
        )

    def add_argmax(self, logits: str, class_count: int) -> str:
        """Add the lowest index of the maximum of `logits` [N, C, H, W], and return its name.

        The ArgMax operator is not used, because TensorRT runs it as a slow TopK.
        """
        self._scope = "argmax"
        maximum = self._add_node("ReduceMax", logits, axes=[1])
        is_lower = self._add_node("Less", logits, maximum)
        indicator = self._add_node("Cast", is_lower, to=self._onnx_float_type)
        penalty = self._add_node("Mul", indicator, self._add_constant(class_count))
        class_indices = self._add_constant(np.arange(class_count)[:, None, None])
        penalized_indices = self._add_node("Add", penalty, class_indices)
        return self._add_node("ReduceMin", penalized_indices, axes=[1], keepdims=0)

    def add_output(self, name: str, tensor_name: str, element_type: int, shape: list[int]) -> None:
        """Add the graph output `name` [N, *shape], which casts `tensor_name` to `element_type`."""
        cast = helper.make_node("Cast", [tensor_name], [name], f"{name}/Cast", to=element_type)
        self.nodes.append(cast)
        self.outputs.append(helper.make_tensor_value_info(name, element_type, ["N", *shape]))

    def add_softmax_output(self, logits: str, shape: list[int]) -> None:
        """Add the graph output `probabilities` [N, *shape], which is computed in float32."""
        self.nodes += [
            helper.make_node("Cast", [logits], ["logits"], "logits/Cast", to=TensorProto.FLOAT),
            helper.make_node("Softmax", ["logits"], ["probabilities"], "logits/Softmax", axis=1),
        ]
        output = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", *shape])
        self.outputs.append(output)

    def add_exit_outputs(
        self, exit_logits: Sequence[str], thresholds: Sequence[float], class_count: int
    ) -> None:
        """Add the output `logits` [N, classes], from the first exit that reaches its threshold.

        `exit_logits` are tensors [N, classes, 1, 1], and `thresholds` are those of all but the
        last. If there are several, the index of the selected one is the output `exit`, int32 [N].
        """
        self._scope = "exits"
        *early_logits, logits = (self._add_node("Flatten", name) for name in exit_logits)
        exit_index = self._add_constant([len(thresholds)]) if thresholds else ""
        for index in reversed(range(len(thresholds))):
            probabilities = self._add_node("Softmax", early_logits[index], axis=1)
            confidence = self._add_node("ReduceMax", probabilities, axes=[1])
            continues = self._add_node("Less", confidence, self._add_constant(thresholds[index]))
            logits = self._add_node("Where", continues, logits, early_logits[index])
            exit_index = self._add_node("Where", continues, exit_index, self._add_constant([index]))
        self.add_output("logits", logits, TensorProto.FLOAT, [class_count])
        if thresholds:
            exit_index = self._add_node("ReduceMax", exit_index, axes=[1], keepdims=0)
            self.add_output("exit", exit_index, TensorProto.INT32, [])

    def _add_constant(self, value: Any, dtype: Any = None) -> str:
        name = f"{self._scope}/c{len(self.initializers)}"
        array = np.asarray(value, dtype or self._float_type)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._scope}/{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
