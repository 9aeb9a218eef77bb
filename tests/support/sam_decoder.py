"""Segment Anything's prompt encoder and mask decoder, written as ONNX from the published weights with no PyTorch."""

import itertools
import json

import numpy as np
from onnx import TensorProto, helper

from tests.support.harness import make_model, node
from zoo.export import download

HEADS, GRID, WIDTH, IMAGE_SIDE, MASKS = 8, 64, 256, 1024, 4


def read_safetensors(path):
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int(file[:8].view("<u8")[0])
    entries = json.loads(file[8:start].tobytes())
    return {
        name: file[start:][slice(*entry["data_offsets"])].view(np.float32).reshape(entry["shape"])
        for name, entry in entries.items()
        if name != "__metadata__"
    }


class Builder:
    def __init__(self, weights):
        self.weights, self.nodes, self.constants, self.names = weights, [], {}, map(str, itertools.count())

    def op(self, kind, *inputs, output=None, **attributes):
        """An input is a value's name or a constant."""
        names = [value if isinstance(value, str) else next(self.names) for value in inputs]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self.constants[name] = np.float32(value) if isinstance(value, float) else np.array(value)
        self.nodes.append(node(kind, names, [output or next(self.names)], **attributes))
        return self.nodes[-1].output[0]

    def pair(self, layer):
        return (self.weights[f"mask_decoder.{layer}.{part}"] for part in ("weight", "bias"))

    def linear(self, layer, x):
        weight, bias = self.pair(layer)
        return self.op("Add", self.op("MatMul", x, weight.T), bias)

    def perceptron(self, name, x, layers=("proj_in", "layers.0", "proj_out")):
        for layer in layers[:-1]:
            x = self.op("Relu", self.linear(f"{name}.{layer}", x))
        return self.linear(f"{name}.{layers[-1]}", x)

    def norm(self, layer, x, epsilon=1e-6):
        return self.op("LayerNormalization", x, *self.pair(layer), epsilon=epsilon)

    def attention(self, name, query, key, value):
        depth = len(next(self.pair(f"{name}.q_proj"))) // HEADS

        def heads(part, x, order):
            split = self.op("Reshape", self.linear(f"{name}.{part}_proj", x), [-1, HEADS, depth])
            return self.op("Transpose", split, perm=order)

        scores = self.op(
            "Mul", self.op("MatMul", heads("q", query, [1, 0, 2]), heads("k", key, [1, 2, 0])), depth**-0.5
        )
        mixed = self.op("MatMul", self.op("Softmax", scores), heads("v", value, [1, 0, 2]))
        return self.linear(f"{name}.out_proj", self.op("Flatten", self.op("Transpose", mixed, perm=[1, 0, 2])))

    def waves(self, places):
        """Of rows (x, y) from 0 to 1."""
        frequencies = self.weights["shared_image_embedding.positional_embedding"]
        angles = self.op(
            "Mul", self.op("MatMul", self.op("Sub", self.op("Mul", places, 2.0), 1.0), frequencies), 2 * np.pi
        )
        return self.op("Concat", self.op("Sin", angles), self.op("Cos", angles), axis=1)

    def tokens(self):
        places = self.op("Div", self.op("Add", self.op("Reshape", "points", [-1, 2]), 0.5), float(IMAGE_SIDE))
        kinds = np.concatenate([self.weights[f"prompt_encoder.point_embed.{label}.weight"] for label in (0, 1)])
        points = self.op("Add", self.waves(places), self.op("Gather", kinds, self.op("Reshape", "labels", [-1])))
        learnt = (self.weights[f"mask_decoder.{name}.weight"] for name in ("iou_token", "mask_tokens"))
        return self.op("Concat", *learnt, points, self.weights["prompt_encoder.not_a_point_embed.weight"], axis=0)

    def transformer(self, tokens, image):
        centres = (np.arange(GRID, dtype=np.float32) + 0.5) / GRID
        grid, prompt = self.waves(np.stack(np.meshgrid(centres, centres), -1).reshape(-1, 2)), tokens

        def attend(name, x, x_places, other, other_places):
            query, key = self.op("Add", x, x_places), self.op("Add", other, other_places)
            return self.op("Add", x, self.attention(name, query, key, other))

        for name in ("transformer.layers.0", "transformer.layers.1"):
            if tokens == prompt:
                tokens = self.attention(f"{name}.self_attn", tokens, tokens, tokens)
            else:
                tokens = attend(f"{name}.self_attn", tokens, prompt, tokens, prompt)
            tokens = self.norm(f"{name}.layer_norm1", tokens)
            tokens = attend(f"{name}.cross_attn_token_to_image", tokens, prompt, image, grid)
            tokens = self.norm(f"{name}.layer_norm2", tokens)
            tokens = self.op("Add", tokens, self.perceptron(f"{name}.mlp", tokens, ("lin1", "lin2")))
            tokens = self.norm(f"{name}.layer_norm3", tokens)
            image = attend(f"{name}.cross_attn_image_to_token", image, grid, tokens, prompt)
            image = self.norm(f"{name}.layer_norm4", image)
        tokens = attend("transformer.final_attn_token_to_image", tokens, prompt, image, grid)
        return self.norm("transformer.layer_norm_final_attn", tokens, 1e-5), image

    def upscaled(self, image):
        x = self.op("Reshape", self.op("Transpose", image), [1, WIDTH, GRID, GRID])
        x = self.op("ConvTranspose", x, *self.pair("upscale_conv1"), strides=[2, 2])
        x = self.norm("upscale_layer_norm", self.op("Transpose", x, perm=[0, 2, 3, 1]))
        x = self.op("Gelu", self.op("Transpose", x, perm=[0, 3, 1, 2]))
        x = self.op("Gelu", self.op("ConvTranspose", x, *self.pair("upscale_conv2"), strides=[2, 2]))
        return self.op("Flatten", x, axis=2)

    def decoder(self):
        image = self.op("Transpose", self.op("Flatten", "embeddings", axis=2))
        image = self.op("Add", image, self.weights["prompt_encoder.no_mask_embed.weight"])
        tokens, image = self.transformer(self.tokens(), image)
        filters = [
            self.perceptron(f"output_hypernetworks_mlps.{i}", self.op("Gather", tokens, [1 + i])) for i in range(MASKS)
        ]
        masks = self.op("MatMul", self.op("Concat", *filters, axis=0), self.upscaled(image))
        scores = self.perceptron("iou_prediction_head", self.op("Gather", tokens, [0]))
        for name, result, sizes in (("masks", masks, [4 * GRID] * 2), ("scores", scores, [])):
            self.op("Gather", self.op("Reshape", result, [1, 1, MASKS, *sizes]), [1, 2, 3], axis=2, output=name)


def make(inputs):
    """`inputs` are those of the suite's sam_decoder."""
    builder = Builder(read_safetensors(download("facebook/sam-vit-base", "model.safetensors")))
    builder.decoder()
    types = {"integers": TensorProto.INT64}
    ports = [helper.make_tensor_value_info(s.name, types.get(s.kind, TensorProto.FLOAT), s.shape) for s in inputs]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("masks", "scores")]
    return make_model(builder.nodes, ports, outputs, builder.constants)
