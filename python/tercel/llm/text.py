"""Turns text and conversations into tokens, and tokens back into text as they come."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._library import InvalidArgument, InvalidModel
from .extra import chat_extra
from .folder import missing_file, read_json, read_text

with chat_extra():
    import jinja2.sandbox
    import tokenizers

Message = Mapping[str, Any]
_TRAINING_MARKS = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")  # they mark the answers, and print nothing
_CONTEXT_TOKENS = 8
_MOST_PENDING = 64
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


def _refuse_conversation(message: str) -> NoReturn:
    raise InvalidArgument(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise missing_file(f"{path} is missing")
        text = read_text(path)
        try:
            self.core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:
            raise InvalidModel(f"{path} is not a tokeniser: {error}") from None
        self.core.no_truncation()
        self.core.no_padding()
        self._folder = folder
        self._config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        self._special = {key: value for key, value in contents.items() if isinstance(value, str)}
        end = self.core.token_to_id(self._special.get("eos_token", ""))
        self.stop_tokens: list[int] = [] if end is None else [end]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the text is not valid Unicode at character {error.start}") from None
        return list(self.core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.core.decode(list(tokens)))

    def _template_source(self) -> str:
        if (path := self._folder / "chat_template.jinja").is_file():
            return read_text(path)
        source = (self._config | read_json(self._folder / "chat_template.json")).get("chat_template")
        if isinstance(source, list):
            source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
        if not isinstance(source, str):
            raise missing_file(f"{path} is missing, and tokenizer_config.json has no chat_template either")
        return source

    @functools.cached_property
    def chat_template(self) -> jinja2.Template:
        """A template is code from the model's publisher, so it runs in Jinja's sandbox."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse_conversation
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        try:
            return environment.from_string(_TRAINING_MARKS.sub(r"{#\1 \2#}", self._template_source()))
        except jinja2.TemplateSyntaxError as error:
            raise InvalidModel(
                f"the chat template of {self._folder} is invalid at line {error.lineno}: {error}"
            ) from None

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The conversation, followed by the start of the assistant's turn."""
        template = self.chat_template
        try:
            text = template.render(self._special, messages=messages, add_generation_prompt=True)
        except InvalidArgument:
            raise
        except Exception as error:
            raise InvalidModel(f"the chat template of {self._folder} failed: {error}") from None
        return self.encode(text, add_special_tokens=False)


class TextStream:
    """Gives text only once its characters are whole, and once it cannot be the start of a stop string.

    The library's own DecodeStream raises an error on some invalid bytes and loses those at the end, and a model may
    sample either.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        """`context` is what the text continues: some tokenisers drop a space at the very start."""
        self._decode = tokenizer.decode
        self._before = list(context[-_CONTEXT_TOKENS:])
        while self._decode(self._before).startswith(_PARTIAL):
            del self._before[0]
        self._pending: list[int] = []
        self._stop = [text for text in stop if text]
        self._held = ""
        self.has_stopped = False

    def _pending_text(self) -> str:
        before, whole = self._decode(self._before), self._decode(self._before + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _release(self, fresh: str, is_last: bool) -> str:
        text = self._held + fresh
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self._held, self.has_stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        cut = len(text) if is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def add(self, token: int) -> str:
        self._pending.append(token)
        fresh = self._pending_text()
        if (not fresh or fresh.endswith(_PARTIAL)) and len(self._pending) < _MOST_PENDING:
            return ""
        self._before, self._pending = self._pending if fresh else self._before, []
        return self._release(fresh, is_last=False)

    def finish(self) -> str:
        return self._release(self._pending_text(), is_last=True)
