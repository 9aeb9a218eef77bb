"""Folders with tiny seeded decoders, laid out as onnxruntime-genai's builder and Optimum write them.

Their tokens are the 256 bytes and two special ones.
"""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, LAYERS, CONTEXT = 258, 64, 4, 2, 16, 2, 640
START, END = 256, 257
TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
# genai: GroupQueryAttention. hybrid: the same with the state of a short convolution. optimum: Concat and a spelt-out
# attention. merged: the same under an If on use_cache_branch. positional: optimum with a causal mask made from
# position_ids, which padding would mislead.
KINDS = ("genai", "hybrid", "optimum", "merged", "positional")
# longrope: genai with other rotary tables for sequences longer than SHORT_CONTEXT.
FROM_GENAI, SHORT_CONTEXT = ("genai", "hybrid", "longrope"), 24


class Graph:
    def __init__(self):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []
        self.random, self.count = np.random.default_rng(0), 0

    def add(self, op, *inputs, outputs=None, **attributes):
        self.count += 1
        outputs = outputs or [f"{op}_{self.count}"]
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def choose(self, condition, if_true, if_false, **settings):
        """An If between two nodes, whose outputs are named "result"."""
        result = [helper.make_tensor_value_info("result", TensorProto.FLOAT, None)]
        first, second = (helper.make_graph([node], "branch", [], result) for node in (if_true, if_false))
        return self.add("If", condition, then_branch=first, else_branch=second, **settings)

    def identity(self, name):
        return helper.make_node("Identity", [name], ["result"])

    def input(self, name, shape, element=TensorProto.INT64):
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def cache(self, past, present, shape):
        self.outputs.append(helper.make_tensor_value_info(present, TensorProto.FLOAT, [None] * len(shape)))
        return self.input(past, ["batch_size", *shape[1:]], TensorProto.FLOAT), present

    def key_and_value(self, layer, head_size):
        shape = [None, KV_HEADS, "past_sequence_length", head_size]
        return [self.cache(f"past_key_values.{layer}.{of}", f"present.{layer}.{of}", shape) for of in ("key", "value")]

    def linear(self, x, rows, columns):
        return self.add("MatMul", x, self.random.normal(0, rows**-0.5, (rows, columns)))

    def norm(self, x):
        return self.add("LayerNormalization", x, self.random.uniform(0.5, 1.5, WIDTH))


def rotary_tables(g, total, kind):
    def tables(base):
        angles = np.arange(CONTEXT)[:, None] * base ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        return [g.constant(wave(angles)) for wave in (np.cos, np.sin)]

    if kind != "longrope":
        return tables(1e2)
    test = g.add("Greater", total, SHORT_CONTEXT)
    return [
        g.choose(test, g.identity(long), g.identity(short))
        for long, short in zip(tables(1e4), tables(1e2), strict=True)
    ]


def grouped_attention(g, layer, q, k, v, kind):
    (past_key, present_key), (past_value, present_value) = g.key_and_value(layer, "kv_cache_dim")
    last = g.add("Sub", g.add("ReduceSum", "attention_mask", [1], keepdims=0), [1])
    total = g.add("Gather", g.add("Shape", "attention_mask"), 1)
    lengths = [g.add("Cast", length, to=TensorProto.INT32) for length in (last, total)]
    inputs = q, k, v, past_key, past_value, *lengths, *rotary_tables(g, total, kind)
    settings = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1, "domain": "com.microsoft"}
    return g.add("GroupQueryAttention", *inputs, outputs=[f"attended_{layer}", present_key, present_value], **settings)


def concatenated(g, past, present, fresh, is_merged):
    if not is_merged:
        return g.add("Concat", past, fresh, axis=2, outputs=[present])
    later = helper.make_node("Concat", [past, fresh], ["result"], axis=2)
    return g.choose("use_cache_branch", later, g.identity(fresh), outputs=[present])


def plain_attention(g, layer, q, k, v, kind):
    is_merged = kind == "merged"
    q, k, v = (g.add("Transpose", g.add("Reshape", x, [0, 0, -1, HEAD_SIZE]), perm=[0, 2, 1, 3]) for x in (q, k, v))
    caches = zip(g.key_and_value(layer, HEAD_SIZE), (k, v), strict=True)
    k, v = (g.add("Tile", concatenated(g, *names, x, is_merged), [1, HEADS // KV_HEADS, 1, 1]) for names, x in caches)
    past = g.add("Gather", g.add("Shape", "past_key_values.0.key"), 2)
    total = g.add("Add", past, g.add("Gather", g.add("Shape", "input_ids"), 1))
    keys, queries = g.add("Range", 0, total, 1), g.add("Unsqueeze", g.add("Range", past, total, 1), [1])
    queries = g.add("Unsqueeze", "position_ids", [1, 3]) if kind == "positional" else queries
    is_kept = g.add("Cast", g.add("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
    is_seen = g.add("And", g.add("LessOrEqual", keys, queries), is_kept)
    scores = g.add("Mul", g.add("MatMul", q, g.add("Transpose", k, perm=[0, 1, 3, 2])), HEAD_SIZE**-0.5)
    weights = g.add("Softmax", g.add("Add", scores, g.add("Where", is_seen, 0.0, -1e30)))
    return g.add("Reshape", g.add("Transpose", g.add("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])


def short_convolution(g, x):
    past, present = g.cache("past.0.conv", "present.0.conv", [None, WIDTH, 2])
    window = g.add("Concat", past, g.add("Transpose", x, perm=[0, 2, 1]), axis=2)
    g.add("Slice", window, [-2], [2**31], [2], outputs=[present])
    mixed = g.add("Conv", window, g.random.normal(0, 0.6, (WIDTH, 1, 3)), group=WIDTH)
    return g.add("Transpose", mixed, perm=[0, 2, 1])


def make_model(kind, table=None):
    """With a `table`, the logits are its row for the last token, and the layers only feed the caches."""
    g, is_plain = Graph(), kind not in FROM_GENAI
    ids = g.input("input_ids", ["batch_size", "sequence_length"])
    g.input("attention_mask", ["batch_size", "total_sequence_length"])
    x = g.add("Gather", g.random.normal(size=(VOCABULARY, WIDTH)), ids)
    if is_plain:
        positions = g.input("position_ids", ["batch_size", "sequence_length"])
        x = g.add("Add", x, g.add("Gather", g.random.normal(size=(CONTEXT, WIDTH)), positions))
    if kind == "merged":
        g.input("use_cache_branch", [1], TensorProto.BOOL)
    if kind == "hybrid":
        x = g.add("Add", x, short_convolution(g, x))
    for layer in range(LAYERS if table is None else 1):
        h = g.norm(x)
        q, k, v = (g.linear(h, WIDTH, heads * HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
        q = g.add("Mul", q, 3.0)  # sharp attention makes the tokens depend on every key
        h = (plain_attention if is_plain else grouped_attention)(g, layer, q, k, v, kind)
        x = g.add("Add", x, g.linear(h, HEADS * HEAD_SIZE, WIDTH))
        x = g.add("Add", x, g.linear(g.add("Tanh", g.linear(g.norm(x), WIDTH, WIDTH)), WIDTH, WIDTH))
    if table is None:
        g.add("Add", g.linear(g.norm(x), WIDTH, VOCABULARY), g.random.normal(0, 0.1, VOCABULARY), outputs=["logits"])
    else:
        g.add("Gather", table, ids, outputs=["logits"])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [None, None, VOCABULARY])
    graph = helper.make_graph(g.nodes, kind, g.inputs, [logits, *g.outputs], g.constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + at): byte for at, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<start>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_folder(folder, kind="genai", table=None):
    is_genai = kind in FROM_GENAI
    file = folder / {"optimum": "onnx/model.onnx", "merged": "decoder_model_merged.onnx"}.get(kind, "model.onnx")
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(make_model(kind, table), file, save_as_external_data=True, location=f"{file.name}.data")
    write_tokenizer(folder)
    special = {"bos_token": "<start>", "eos_token": {"content": "<end>"}}
    configs = {"tokenizer_config.json": special if is_genai else {**special, "chat_template": TEMPLATE}}
    if is_genai:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        model = {"type": "llama", "context_length": CONTEXT, "eos_token_id": END, "decoder": {"filename": file.name}}
        configs["genai_config.json"] = {"model": model, "search": {"do_sample": False, "top_k": 1}}
    else:
        configs["config.json"] = {"model_type": "llama", "max_position_embeddings": CONTEXT}
        configs["generation_config.json"] = {"eos_token_id": [END]}
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config))
    return folder


def reciting(text):
    """A table for a model that answers a line feed with this text, in which no byte may occur twice."""
    tokens = [ord("\n"), *text.encode(), END]
    assert len(set(tokens)) == len(tokens)
    table = np.zeros((VOCABULARY, VOCABULARY))
    table[:, ord("z")] = 50  # whatever else comes is followed by an endless row of these
    table[tokens[:-1], tokens[1:]] = 100
    return table


def reference_logits(kind, tokens):
    """ONNX Runtime's, for every position in one run."""
    model = make_model(kind)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its idle threads spin
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    known = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], "position_ids": [range(len(tokens))]}
    known |= {"use_cache_branch": [False], "past.0.conv": np.zeros((1, WIDTH, 2), np.float32)}
    empty = np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32)
    return session.run(["logits"], {port.name: np.array(known.get(port.name, empty)) for port in session.get_inputs()})[
        0
    ][0]
