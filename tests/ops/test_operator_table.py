"""The operator table against its page and against the schemas of the installed onnx and onnxruntime."""

import re
from dataclasses import dataclass
from functools import cache

import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tests.support.harness import BUILD, ROOT, run, succeeded

WORD = re.compile(r"[~!]?(?P<name>\w+)(?P<variadic>\*)?(=(?P<values>[-\w|:]+))?(@\d*\.\.\d*)?")
ROW = re.compile(r"^\| (\w+) \| (\d+) \| (\d+) \| \w+ \| `(.*)` \|$", re.MULTILINE)


@dataclass
class Row:
    name: str
    first_opset: int
    last_version: int
    inputs: list
    outputs: list
    attributes: list


@cache
def page():
    return succeeded(run(BUILD / "list-operators"))


def parse_row(name, first, last, signature):
    inputs, _, rest = signature.replace("\\|", "|").partition("->")
    outputs, _, attributes = rest.partition(":")
    sections = [[WORD.fullmatch(word) for word in text.split()] for text in (inputs, outputs, attributes)]
    assert all(all(words) for words in sections), f"{name} has a malformed signature"
    return Row(name, int(first), int(last), *sections)


@cache
def table():
    """The newest opset and the rows of each domain."""
    domains = {}
    for section in page().split("\n## ")[1:]:
        domain = section.split()[0]
        newest = int(re.search(r"newest known opset is (\d+)", section)[1])
        domains["" if domain == "ai.onnx" else domain] = newest, [parse_row(*row) for row in ROW.findall(section)]
    return domains


def default_of(attribute):
    if isinstance(attribute, onnx.defs.OpSchema.Attribute):
        proto = attribute.default_value
    else:
        proto = onnx.AttributeProto.FromString(attribute._default_value)
    value = onnx.helper.get_attribute_value(proto) if proto.type else None
    return value.decode() if isinstance(value, bytes) else f"{value:g}" if isinstance(value, int | float) else None


def port_gaps(kind, ports, words):
    for index, port in enumerate(ports):
        is_variadic = port.option.name == "Variadic"
        if not (words and words[-1]["variadic"]) and (is_variadic or index >= len(words)):
            yield f"{kind} {index} ({port.name})"


def gaps(schema, row):
    """What the schema has and the row neither implements nor refuses."""
    if schema.since_version > row.last_version:
        yield "the version itself"
    yield from port_gaps("input", schema.inputs, row.inputs)
    yield from port_gaps("output", schema.outputs, row.outputs)
    words = {word["name"]: word for word in row.attributes}
    for name, attribute in schema.attributes.items():
        if name not in words:
            if name != "consumed_inputs":
                yield f"attribute {name}"
            continue
        # ONNX Runtime writes defaults into the nodes that the plugin sees. GRU-1's default is misspelt.
        values = words[name]["values"]
        if values and default_of(attribute) not in (None, "", "foward", *values.split("|")):
            yield f"the default of attribute {name}"


def unaccounted(schemas):
    for schema in schemas:
        newest, rows = table().get(schema.domain, (None, []))
        if rows and schema.since_version > newest:
            yield f"{schema.domain} {schema.name}-{schema.since_version}: a new opset"
        # A version before an operator's first row is refused whole.
        rows = [row for row in rows if row.name == schema.name and row.first_opset <= schema.since_version]
        for gap in gaps(schema, rows[-1]) if rows else ():
            yield f"{schema.domain} {schema.name}-{schema.since_version}: {gap}"


def test_the_page_is_current():
    assert page() == (ROOT / "docs/operators.md").read_text()


def test_no_row_appears_twice():
    for _, rows in table().values():
        assert len(rows) == len({(row.name, row.first_opset) for row in rows})


def test_the_default_domain_is_covered():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert standard - {row.name for row in table()[""][1]} == {"Constant", "ImageDecoder"}


@pytest.mark.parametrize(
    "schemas", [onnx.defs.get_all_schemas_with_history, get_all_operator_schema], ids=["onnx", "onnxruntime"]
)
def test_all_of_every_schema_is_implemented_or_refused(schemas):
    assert sorted(unaccounted(schemas())) == []


def test_a_new_release_would_be_noticed():
    schema, opset = onnx.defs.OpSchema, table()[""][0] + 1
    ports = [schema.FormalParameter(name, "T") for name in "AB"]
    future = schema(
        "Gelu",
        "",
        opset,
        inputs=ports,
        outputs=ports,
        type_constraints=[("T", ["tensor(float)"], "")],
        attributes=[
            schema.Attribute("slope", schema.AttrType.FLOAT),
            schema.Attribute("approximate", onnx.helper.make_attribute("approximate", "sigmoid")),
        ],
    )
    assert {line.split(": ")[1] for line in unaccounted([future])} == {
        "a new opset",
        "the version itself",
        "input 1 (B)",
        "output 1 (B)",
        "attribute slope",
        "the default of attribute approximate",
    }
