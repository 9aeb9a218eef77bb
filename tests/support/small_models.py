"""Small networks that reach each family of kernels, with seeded weights and results from ONNX Runtime."""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.support.harness import make_model, node, port, save, write_data_set
from zoo.reference import Reference


class Network:
    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.inputs, self.constants = [], {}, {}

    def input(self, *shape):
        return self.given(self.random.standard_normal(shape, np.float32))

    def given(self, array):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def weight(self, *shape, fan_in=4):
        return self.random.standard_normal(shape, np.float32) / np.float32(math.sqrt(fan_in))

    def op(self, op, *operands, **attributes):
        """An operand is a value's name, or else a constant."""
        output = f"{op}{len(self.nodes)}"
        names = [operand if isinstance(operand, str) else f"{output}.{i}" for i, operand in enumerate(operands)]
        self.constants |= {name: value for name, value in zip(names, operands, strict=True) if value is not name}
        self.nodes.append(node(op, names, [output], name=output, **attributes))
        return output

    def linear(self, x, inputs, outputs):
        return self.op("Add", self.op("MatMul", x, self.weight(inputs, outputs, fan_in=inputs)), self.weight(outputs))

    def conv(self, x, inputs, outputs, size, stride=1, group=1):
        weight = self.weight(outputs, inputs // group, size, size, fan_in=inputs // group * size * size)
        return self.op("Conv", x, weight, self.weight(outputs), pads=[size // 2] * 4, strides=[stride] * 2, group=group)

    def norm(self, x, width):
        return self.op("LayerNormalization", x, 1 + self.weight(width), self.weight(width))

    def write(self, output, folder, open_sizes=False):
        """With `open_sizes` the first axis of each input is a symbol."""
        inputs = [
            port(name, array, [f"size{len(array)}", *array.shape[1:]] if open_sizes else None)
            for name, array in self.inputs.items()
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        path = save(make_model(self.nodes, inputs, outputs, self.constants), folder / "model.onnx")
        write_data_set(folder, self.inputs.values(), Reference(path).run(self.inputs).values())
        return folder


def residual_network(net):
    x = net.op("Relu", net.conv(net.input(2, 3, 30, 34), 3, 32, 7, stride=2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    branch = net.conv(net.op("Relu", net.conv(x, 32, 64, 3)), 64, 32, 1)
    x = net.op("GlobalAveragePool", net.op("Relu", net.op("Add", x, branch)))
    return net.op("Gemm", net.op("Flatten", x), net.weight(10, 32, fan_in=32), net.weight(10), transB=1)


def inverted_bottleneck(net):
    x = net.op("Clip", net.conv(net.input(1, 24, 13, 11), 24, 48, 1), np.float32(0), np.float32(6))
    x = net.op("HardSwish", net.conv(x, 48, 48, 3, stride=2, group=48))
    return net.conv(x, 48, 20, 3, group=2)


def encoder_layer(net, batch=2, length=40, width=128, heads=2):
    x = net.op("Gather", net.weight(50, width), net.given(net.random.integers(0, 50, (batch, length))))
    mask = net.given(np.where(np.arange(length) < [[length], [23]], 0, -1e4).astype(np.float32)[:, None, None])
    query, key, value = (
        net.op("Transpose", net.op("Reshape", net.linear(x, width, width), np.int64([0, 0, heads, -1])), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = net.op("Add", net.op("Div", net.op("MatMul", query, key), np.float32(8)), mask)
    mixed = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), value), perm=[0, 2, 1, 3])
    x = net.norm(net.op("Add", x, net.linear(net.op("Reshape", mixed, np.int64([0, 0, -1])), width, width)), width)
    hidden = net.op("Gelu", net.linear(x, width, 2 * width))
    return net.norm(net.op("Add", x, net.linear(hidden, 2 * width, width)), width)


def aligned_product(net):
    return net.op("Relu", net.linear(net.input(256, 192), 192, 256))


def ragged_product(net):
    return net.op("MatMul", net.input(3, 37, 51), net.input(51, 29))


def matrix_vector(net):
    return net.linear(net.op("Tanh", net.linear(net.input(1, 1024), 1024, 96)), 96, 7)


def row_work(net):
    x = net.op("Transpose", net.input(70, 3, 45), perm=[2, 1, 0])
    x = net.op("CumSum", net.op("Concat", net.op("Softmax", x), net.op("Sigmoid", x), axis=2), np.int64(2))
    return net.op("Div", x, net.op("ReduceMax", x, np.int64([0])))


NETWORKS = {
    build.__name__: build
    for build in (
        residual_network,
        inverted_bottleneck,
        encoder_layer,
        aligned_product,
        ragged_product,
        matrix_vector,
        row_work,
    )
}


def write_network(name, folder, open_sizes=False):
    net = Network()
    return net.write(NETWORKS[name](net), folder, open_sizes)
