"""Choose the nodes of an ONNX graph that run in 8 bits.

The rules read only the graph's structure. So an untrained network that is timed gets the same 8-bit
layers as the trained one that is exported.
"""

import math
from collections.abc import Mapping
from itertools import dropwhile

import onnx

Shapes = Mapping[str, tuple[int, ...]]
_LEAST_LINEAR_WEIGHTS = 16_384
_LEAST_FIRST_WIDTH = 32
_LAYERS = ("Conv", "Gemm", "MatMul")
_GATES = ("Sigmoid", "HardSigmoid")
_CLAMPS = ("Relu", "Clip")


def attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next((onnx.helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


class Int8Layers:
    """Chooses the nodes. `shapes` covers the graph's float activations, and `weights` its constants."""

    def __init__(self, graph: onnx.GraphProto, shapes: Shapes, weights: Shapes):
        self._shapes, self._weights = shapes, weights
        self._producers = {name: node for node in graph.node for name in node.output}
        self._consumers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input:
                self._consumers.setdefault(name, []).append(node)
        self._graph_outputs = {value.name for value in graph.output}
        self._layers = self._choose_layers(graph)
        self.nodes: set[str] = set()
        """The nodes that run in 8 bits, each by the name of its output."""
        self.outputs: set[str] = set()
        """The activations that those nodes write in 8 bits."""
        for node in graph.node:
            if self._runs_in_8_bits(node):
                self.nodes.add(node.output[0])
                # The BNNeck scales each feature on its own, and would magnify a linear layer's rounding.
                if node.op_type not in ("Gemm", "MatMul"):
                    self.outputs.add(self._after_clamp(node.output[0]))

    def feeds_only_hard_swish(self, name: str) -> bool:
        consumers = self._consumers.get(name, [])
        return name not in self._graph_outputs and {one.op_type for one in consumers} == {"HardSwish"}

    def _choose_layers(self, graph: onnx.GraphProto) -> set[str]:
        """Choose the convolutions and linear layers, from the first wide one on.

        The narrow layers before it are no faster in 8 bits. Their channels' ranges also differ widely, and
        one scale for all of them would erase the small ones.
        """
        layers = [node for node in graph.node if self._is_plain_layer(node) and not self._is_sensitive(node)]
        widths = [min(self._weights[node.input[1]][:2]) for node in layers if node.op_type == "Conv"]
        wide = min(_LEAST_FIRST_WIDTH, max(widths, default=0))
        chosen = dropwhile(lambda node: min(self._weights[node.input[1]][:2]) < wide, layers)
        return {node.output[0] for node in chosen}

    def _runs_in_8_bits(self, node: onnx.NodeProto) -> bool:
        if not node.input or node.input[0] not in self._shapes or node.output[0] not in self._shapes:
            return False
        source, result = node.input[0], node.output[0]
        match node.op_type:
            case "Conv" | "Gemm" | "MatMul":
                return result in self._layers
            case "MaxPool" | "AveragePool" | "Sigmoid":
                return source in self.outputs and len(node.output) == 1
            case "GlobalAveragePool":  # only in a channel gate, not in a norm or the head
                consumers = self._consumers.get(result, [])
                return source in self.outputs and {one.op_type for one in consumers} == {"Conv"}
            case "Add":  # a shortcut
                shapes = {self._shapes.get(name) for name in node.input}
                return len(shapes) == 1 and not self.outputs.isdisjoint(node.input)
            case "Mul":  # a channel gate, or SiLU
                is_gated = any(self.producer_type(name) in _GATES for name in node.input)
                is_float = all(name in self._shapes for name in node.input)
                return is_gated and is_float and not self.outputs.isdisjoint(node.input)
        return False

    def producer_type(self, name: str) -> str | None:
        return self._producers[name].op_type if name in self._producers else None

    def _after_clamp(self, name: str) -> str:
        """Return the output of a ReLU that alone reads `name`. Runtimes merge it into the rounding."""
        consumers = self._consumers.get(name, [])
        if len(consumers) == 1 and consumers[0].op_type in _CLAMPS and name not in self._graph_outputs:
            return str(consumers[0].output[0])
        return name

    def _is_plain_layer(self, node: onnx.NodeProto) -> bool:
        """Say whether the node has constant weights, in a form for which there is an 8-bit kernel."""
        if node.op_type not in _LAYERS or not {node.input[0], node.output[0]} <= self._shapes.keys():
            return False
        if not all(name in self._weights for name in node.input[1:] if name):
            return False
        if node.op_type == "Conv":
            return True
        is_scaled = attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1
        outputs = self._shapes[node.output[0]][-1:]
        has_plain_bias = all(self._weights[name] == outputs for name in node.input[2:] if name)
        return len(self._weights[node.input[1]]) == 2 and has_plain_bias and not is_scaled

    def _is_sensitive(self, node: onnx.NodeProto) -> bool:
        """Say whether rounding this layer costs much accuracy for the time that it saves."""
        if self._feeds_softmax(node.output[0]):
            return True
        if node.op_type != "Conv" or math.prod(self._shapes[node.output[0]][2:]) == 1:  # routers and gates
            return math.prod(self._weights[node.input[1]]) < _LEAST_LINEAR_WEIGHTS
        return self._shapes[node.input[0]][1] <= 3  # it takes the image itself

    def _feeds_softmax(self, name: str) -> bool:
        """Say whether `name` goes into a softmax, which would magnify its rounding exponentially."""
        for consumer in self._consumers.get(name, []):
            if consumer.op_type in ("Softmax", "LogSoftmax", "Exp"):
                return True
            is_layer = consumer.op_type in _LAYERS
            operands = [self._shapes[one] for one in consumer.input if one in self._shapes]
            result = self._shapes.get(consumer.output[0], ())
            # Follow the values through changes of shape and scale, but not through layers, sums or means.
            keeps_values = len(operands) == 1 and math.prod(operands[0]) == math.prod(result)
            if keeps_values and not is_layer and self._feeds_softmax(consumer.output[0]):
                return True
        return False
