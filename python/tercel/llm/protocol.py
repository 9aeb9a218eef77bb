"""The bodies of OpenAI's requests for completions and chat completions, and of the answers to them."""

import time
import uuid
from typing import Annotated, Any, ClassVar, Literal

from .extra import chat_extra
from .model import LanguageModel

with chat_extra():
    from pydantic import BaseModel, ConfigDict, Field, StrictInt

Json = dict[str, Any]
StopString = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=1)]
# What Tercel lacks, with the values that ask for nothing. Any other would change the answer, so it is refused.
_LACKING: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tools": ([],),
    "top_logprobs": (0,),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What both kinds of request have. top_k, min_p and repetition_penalty are extensions."""

    model_config = ConfigDict(extra="allow")
    id_prefix: ClassVar[str]
    continues_text: ClassVar[bool]

    n: Count | None = None
    max_tokens: Count | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def unsupported(self) -> str | None:
        extra = self.model_extra or {}
        return next((key for key, idle in _LACKING.items() if extra.get(key) not in (None, *idle)), None)

    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def settings(self, choice: int) -> Json:
        sampling = self.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty"})
        top_k = 0 if self.top_k == -1 else self.top_k  # as other servers spell "off"
        seed = None if self.seed is None else self.seed + choice
        return {**sampling, "top_k": top_k, "seed": seed, "max_new_tokens": self.token_limit()}

    def token_limit(self) -> int | None:
        raise NotImplementedError

    def prompt_count(self) -> int:
        return 1

    def prompts(self, model: LanguageModel) -> list[list[int]]:
        raise NotImplementedError

    def object_name(self) -> str:
        raise NotImplementedError

    def content(self, text: str, is_first: bool) -> Json:
        """The members of a choice that carry its text."""
        raise NotImplementedError

    def envelope(self, model: str) -> Json:
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": self.object_name(), "created": int(time.time()), "model": model}


class CompletionBody(Body):
    id_prefix = "cmpl"
    continues_text = True

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]

    def token_limit(self) -> int | None:
        return self.max_tokens if "max_tokens" in self.model_fields_set else 16

    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def prompt_count(self) -> int:
        return len(self._prompts())

    def prompts(self, model: LanguageModel) -> list[list[int]]:
        return [model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in self._prompts()]

    def object_name(self) -> str:
        return "text_completion"

    def content(self, text: str, is_first: bool) -> Json:
        return {"text": text}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None

    def for_template(self) -> Json:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class ChatBody(Body):
    id_prefix = "chatcmpl"
    continues_text = False

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def prompts(self, model: LanguageModel) -> list[list[int]]:
        return [model.tokenizer.encode_chat([message.for_template() for message in self.messages])]

    def object_name(self) -> str:
        return "chat.completion.chunk" if self.stream else "chat.completion"

    def content(self, text: str, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self.stream else "message": message}
