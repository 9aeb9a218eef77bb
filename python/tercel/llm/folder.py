"""Finds a model's files in a folder or on the hub, and reads its configuration.

onnxruntime-genai's folders have genai_config.json beside the model. Optimum's and onnx-community's have config.json,
and one file for each precision, often in onnx/.
"""

import errno
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from .._library import InvalidArgument, InvalidModel, Unsupported
from .extra import chat_extra

GENAI_CONFIG = "genai_config.json"
_STEMS = ("model", "decoder_model_merged")
_PRECISIONS = ("", "_fp16", "_q4f16", "_q4", "_quantized", "_int8", "_uint8", "_bnb4")  # the most accurate first
_PREFERRED = [f"{stem}{precision}.onnx" for precision in _PRECISIONS for stem in _STEMS]
_LENGTH_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def missing_file(message: str) -> FileNotFoundError:
    error = FileNotFoundError(message)
    error.errno = errno.ENOENT
    return error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidModel(f"{path} is not UTF-8 text: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        parsed = json.loads(read_text(path)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise InvalidModel(f"{path} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidModel(f"{path} must hold a JSON object")
    return parsed


def _member(config: dict[str, Any], key: str, *kinds: type) -> Any:
    value = config.get(key)
    if value is not None and not isinstance(value, kinds):
        raise InvalidModel(f"the model's configuration has {value!r:.60} for '{key}', which is no {kinds[0].__name__}")
    return value


def _choose_file(place: object, names: Collection[str], wanted: str | None) -> str:
    """`names` are the relative paths of the ONNX files that there are."""
    listed = ", ".join(sorted(names))
    if not names:
        advice = "onnxruntime-genai's builder and optimum-cli export one from PyTorch weights"
        raise missing_file(f"{place} has no ONNX file, such as model.onnx or onnx/model.onnx: {advice}")
    if wanted:
        matches = [name for name in names if name == wanted] or [name for name in names if name.endswith(f"/{wanted}")]
        if not matches:
            raise missing_file(f"{place} has no file {wanted}; it has {listed}")
    else:
        usual = (folder + name for name in _PREFERRED for folder in ("", "onnx/"))
        matches = [name for name in usual if name in names][:1] or list(names)
    if len(matches) > 1:
        raise InvalidArgument(f"{place} has several models; choose one with --file or file=: {listed}")
    return matches[0]


def _download(name: str, wanted: str | None) -> Path:
    """Fetches one model with its data and the small files beside and above it, unless they are cached."""
    with chat_extra():
        import huggingface_hub as hub
    try:
        try:
            names = hub.list_repo_files(name)
        except Exception as unreachable:
            try:
                cached = Path(hub.snapshot_download(name, local_files_only=True))
            except OSError:
                raise unreachable from None
            return cached / _choose_file(name, _onnx_files(cached), wanted)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise missing_file(f"{name} is no folder here, and the hub does not give it: {reason}") from error
    file = _choose_file(name, [each for each in names if each.endswith(".onnx")], wanted)
    folders = PurePosixPath(file).parents
    settings = [each for each in names if each.endswith((".json", ".jinja")) and PurePosixPath(each).parent in folders]
    patterns = [*settings, *(each for each in names if each.startswith(file))]
    return Path(hub.snapshot_download(name, allow_patterns=patterns), file)


def _onnx_files(folder: Path) -> list[str]:
    patterns = ("*/" * depth + "*.onnx" for depth in range(3))
    paths = (path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern))
    return [path for path in paths if not re.search(r"(^|/)\.", path)]


def _local_file(folder: Path, wanted: str | None) -> Path:
    model = _member(read_json(folder / GENAI_CONFIG), "model", dict)
    if model and not wanted:
        if not (decoder := _member(model, "decoder", dict)):
            raise Unsupported(f"{folder}: the model family {model.get('type')!r} has no decoder in {GENAI_CONFIG}")
        file = folder / str(_member(decoder, "filename", str) or "model.onnx")
        if not file.is_file():
            raise missing_file(f"{file} is missing, which {GENAI_CONFIG} names as the decoder")
        return file
    return folder / _choose_file(folder, _onnx_files(folder), wanted)


@dataclass(frozen=True)
class ModelFolder:
    path: Path  # holds the configuration and the tokeniser
    model_file: Path
    name: str
    family: str | None
    max_context_length: int  # 0 if unknown
    stop_tokens: list[int]
    sampling: dict[str, Any]  # the publisher's defaults


def _sampling_defaults(search: dict[str, Any]) -> dict[str, Any]:
    """Without do_sample the other values are placeholders, such as a top_k of 1."""
    keys = ["repetition_penalty", *(_SAMPLING_KEYS if search.get("do_sample") else ())]
    given = {key: value for key in keys if (value := _member(search, key, int, float)) is not None}
    return {"temperature": 1.0 if search.get("do_sample") else 0.0, **given}


def _describe(file: Path, name: str, needs_config: bool) -> ModelFolder:
    folders = [file.parent, file.parent.parent] if file.parent.name == "onnx" else [file.parent]
    configured = [each for each in folders if (each / GENAI_CONFIG).exists() or (each / "config.json").exists()]
    if needs_config and not configured:
        raise missing_file(f"{folders[-1]} has neither {GENAI_CONFIG} nor config.json")
    folder = (configured or folders)[0]
    genai, config = read_json(folder / GENAI_CONFIG), read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json")
    model = {**config, **(_member(config, "text_config", dict) or {}), **(_member(genai, "model", dict) or {})}
    ends = [_member(source, "eos_token_id", int, list) for source in (model, generation)]
    return ModelFolder(
        folder,
        file,
        name,
        model.get("type") or config.get("model_type"),
        next((length for key in _LENGTH_KEYS if (length := _member(model, key, int))), 0),
        [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])],
        _sampling_defaults(_member(genai, "search", dict) or generation),
    )


def find_model(source: str | os.PathLike[str], file: str | None = None) -> ModelFolder:
    """`source` is a folder, an ONNX file or a name on the hub. `file` chooses among several models."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _describe(_local_file(path, file), path.resolve().name, needs_config=True)
    if path.exists():
        return _describe(path.absolute(), path.stem, needs_config=False)
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or path.parent.exists():
        raise missing_file(f"there is no folder {path}; a name on the hub looks like OWNER/NAME")
    return _describe(_download(source, file), source, needs_config=True)
