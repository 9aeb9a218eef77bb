"""What a session's model declares: its inputs, its outputs and its metadata."""

from dataclasses import dataclass
from typing import Any

from ._library import Handle, decode, items, library

Port = dict[str, Any]
_KINDS = {0: "tensor", 1: "sequence", 3: "map"}


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
    graph_description: str = ""


def read_metadata(session: Handle) -> ModelMetadata:
    fields = map(decode, items(library.tercel_session_model_text, session))  # in the order of tercel_model_field
    producer, domain, description, graph, graph_description, *_ = fields
    keys = map(decode, items(library.tercel_session_metadata_key, session))
    values = map(decode, items(library.tercel_session_metadata_value, session))
    version = library.tercel_session_model_version(session)
    custom = dict(zip(keys, values, strict=True))
    return ModelMetadata(producer, graph, domain, description, version, custom, graph_description)


def _read_size(port: int, axis: int) -> int | str | None:
    size: int = library.tercel_port_size(port, axis)
    if size >= 0:
        return size
    symbol = library.tercel_port_symbol(port, axis)
    return None if symbol is None else decode(symbol)


def _read_port(port: int) -> Port:
    """The type or the shape is None where the model leaves it out."""
    code, rank = library.tercel_port_type(port), library.tercel_port_rank(port)
    return {
        "name": decode(library.tercel_port_name(port)),
        "kind": _KINDS[library.tercel_port_kind(port)],
        "key_type": library.tercel_type_name(key).decode() if (key := library.tercel_port_key_type(port)) else None,
        "optional": bool(library.tercel_port_is_optional(port)),
        "has_default": bool(library.tercel_port_has_default(port)),
        "type": library.tercel_type_name(code).decode() if code else None,
        "shape": [_read_size(port, axis) for axis in range(rank)] if rank >= 0 else None,
    }


def read_inputs(session: Handle) -> list[Port]:
    return [_read_port(port) for port in items(library.tercel_session_declared_input, session)]


def read_outputs(session: Handle) -> list[Port]:
    return [_read_port(port) for port in items(library.tercel_session_output, session)]


def infer_outputs(session: Handle) -> list[Port]:
    ports = Handle("ports", library.tercel_session_infer_outputs, session, borrowed=session)
    return [_read_port(port) for port in items(library.tercel_ports_item, ports)]
