"""An ASGI application that serves a language model by OpenAI's protocol."""

import asyncio
import contextlib
import functools
import hmac
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from .._library import Error, InvalidArgument
from .extra import chat_extra
from .model import LanguageModel
from .protocol import Body, ChatBody, CompletionBody, Json
from .scheduler import Event, Job
from .text import TextStream

with chat_extra():
    from pydantic import ValidationError
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route
    from starlette.types import Receive, Scope, Send

MAX_QUEUE = 64
MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 60
CHUNK_SECONDS = 0.01  # a GPU makes tokens faster than Python can send them one by one
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def _error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(_error_body(error.status_code, error.detail), error.status_code, error.headers)
    status = 400 if isinstance(error, InvalidArgument | FileNotFoundError) else 500
    return JSONResponse(_error_body(status, str(error)), status)


def _parse(kind: type[Body], data: bytes) -> Body:
    try:
        body = kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}") from None
    if key := body.unsupported():
        raise HTTPException(400, f"{key} is not supported")
    return body


@dataclass
class _Choice:
    job: Job
    stream: TextStream
    unsent: str = ""
    finish_reason: str | None = None
    token_count: int = 0
    reused_tokens: int = 0
    is_announced: bool = False

    def take(self, event: Event) -> None:
        self.token_count += 1
        self.reused_tokens = event.reused_tokens
        if event.finish_reason != "stop":
            self.unsent += self.stream.add(event.token)
        self.finish_reason = "stop" if self.stream.has_stopped else event.finish_reason
        if self.finish_reason:
            self.unsent += self.stream.finish()
            self.job.cancel()


class _Answer:
    """The choices of one request, while they are generated."""

    def __init__(self, model: LanguageModel, body: Body) -> None:
        self._model, self._body = model, body
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Event | Exception]] = deque()
        self._has_events = asyncio.Event()
        self._choices: list[_Choice] = []
        self._envelope = body.envelope(model.folder.name)
        self._prompt_tokens = 0

    def _deliver(self, index: int, event: Event | Exception) -> None:
        self._events.append((index, event))
        if not self._has_events.is_set():
            with contextlib.suppress(RuntimeError):  # the loop closes when the server stops
                self._loop.call_soon_threadsafe(self._has_events.set)

    async def start(self) -> None:
        model, body = self._model, self._body
        for prompt in await asyncio.to_thread(body.prompts, model):
            self._prompt_tokens += len(prompt)
            for number in range(body.n or 1):
                deliver = functools.partial(self._deliver, len(self._choices))
                job = model.submit(prompt, deliver, stop_tokens=model.text_stop_tokens, **body.settings(number))
                context = [token for token in prompt if token >= 0] if body.continues_text else ()
                self._choices.append(_Choice(job, TextStream(model.tokenizer, context, body.stop_strings())))
        await asyncio.gather(*(asyncio.wrap_future(choice.job.accepted) for choice in self._choices))

    def cancel(self) -> None:
        for choice in self._choices:
            choice.job.cancel()

    async def _progress(self) -> AsyncIterator[set[int]]:
        """Yields the choices that have changed."""
        pause = 0.0
        while not all(choice.finish_reason for choice in self._choices):
            await asyncio.sleep(pause)
            await self._has_events.wait()
            self._has_events.clear()
            changed, pause = set(), CHUNK_SECONDS
            while self._events:
                index, event = self._events.popleft()
                if self._choices[index].finish_reason:
                    continue
                if isinstance(event, Exception):
                    raise event
                self._choices[index].take(event)
                changed.add(index)
            yield changed

    def _flush(self, index: int) -> Json:
        choice = self._choices[index]
        content = self._body.content(choice.unsent, is_first=not choice.is_announced)
        choice.unsent, choice.is_announced = "", True
        return {"index": index, **content, "logprobs": None, "finish_reason": choice.finish_reason}

    def _usage(self) -> Json:
        made = sum(choice.token_count for choice in self._choices)
        reused = sum(choice.reused_tokens for choice in self._choices[:: self._body.n or 1])
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": made}
        return {**counts, "total_tokens": sum(counts.values()), "prompt_tokens_details": {"cached_tokens": reused}}

    async def whole(self) -> Json:
        async for _ in self._progress():
            pass
        choices = [self._flush(index) for index in range(len(self._choices))]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        try:
            async for changed in self._progress():
                for index in sorted(changed):
                    if self._choices[index].unsent or self._choices[index].finish_reason:
                        yield {**self._envelope, "choices": [self._flush(index)]}
        except Error as error:
            yield _error_body(500, str(error))
        else:
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield {**self._envelope, "choices": [], "usage": self._usage()}


async def _send_events(send: Send, chunks: AsyncIterator[Json]) -> None:
    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for chunk in chunks:
        await send({"type": "http.response.body", "body": f"data: {json.dumps(chunk)}\n\n".encode(), "more_body": True})
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _Server:
    def __init__(self, model: LanguageModel, api_key: str | None, max_queue: int, max_body_bytes: int) -> None:
        self.model, self.api_key, self.max_body_bytes = model, api_key, max_body_bytes
        self.capacity, self.sequences = model.max_batch + max_queue, 0
        self.created = int(time.time())

    def authorize(self, request: Request) -> None:
        """Without a key, any web page that the user opens could post to a server on loopback."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not self.api_key:
            if "origin" in request.headers:
                raise HTTPException(403, "requests from web pages need a server that has an API key")
        elif not (hmac.compare_digest(token.strip().encode(), self.api_key.encode()) and scheme.lower() == "bearer"):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def models(self, request: Request) -> Response:
        self.authorize(request)
        name = self.model.folder.name
        entry = {"id": name, "object": "model", "created": self.created, "owned_by": "tercel"}
        entry["max_model_len"] = self.model.context_length
        if request.path_params.get("name", name) != name:
            raise HTTPException(404, f"this server has only the model {name}")
        return JSONResponse(entry if request.path_params else {"object": "list", "data": [entry]})

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": self.sequences})

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.sequences + count > self.capacity:
            raise HTTPException(
                429, f"the queue is full: {self.capacity} requests may run or wait", {"Retry-After": "1"}
            )
        self.sequences += count
        try:
            yield
        finally:
            self.sequences -= count

    async def read_body(self, request: Request) -> bytes:
        too_large = HTTPException(413, f"the body is larger than {self.max_body_bytes} bytes")
        if int(request.headers.get("content-length", 0)) > self.max_body_bytes:
            raise too_large
        data = bytearray()
        async for piece in request.stream():
            data += piece
            if len(data) > self.max_body_bytes:
                raise too_large
        return bytes(data)

    async def respond(self, body: Body, request: Request, send: Send) -> None:
        count = body.prompt_count() * (body.n or 1)
        if count > self.capacity:
            raise HTTPException(400, f"the request asks for {count} choices, but the limit is {self.capacity}")
        answer = _Answer(self.model, body)
        try:
            with self.places(count - 1):
                await answer.start()
                if body.stream:
                    await _send_events(send, answer.chunks())
                else:
                    await JSONResponse(await answer.whole())(request.scope, request.receive, send)
        finally:
            answer.cancel()


@dataclass(frozen=True)
class _Completions:
    """An endpoint in plain ASGI, so that it can watch for the client's departure for as long as it works."""

    server: _Server
    kind: type[Body]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self.server.authorize(request)
        with self.server.places(1), contextlib.suppress(ClientDisconnect):
            try:
                data = await asyncio.wait_for(self.server.read_body(request), BODY_SECONDS)
            except asyncio.TimeoutError:
                raise HTTPException(408, f"the body took more than {BODY_SECONDS} seconds to arrive") from None
            work = asyncio.create_task(self.server.respond(_parse(self.kind, data), request, send))
            watch = asyncio.create_task(_until_disconnect(receive))
            try:
                await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
            finally:
                work.cancel()
                watch.cancel()


def create_app(
    model: LanguageModel, api_key: str | None = None, max_queue: int = MAX_QUEUE, max_body_bytes: int = MAX_BODY_BYTES
) -> Starlette:
    """`max_queue` requests may wait beside the model's `max_batch` that run."""
    _ = model.tokenizer  # a missing file is reported now, and not to each client
    server = _Server(model, api_key, max_queue, max_body_bytes)
    routes = [
        Route("/health", server.health),
        Route("/v1/models", server.models),
        Route("/v1/models/{name:path}", server.models),
        Route("/v1/completions", _Completions(server, CompletionBody), methods=["POST"]),
        Route("/v1/chat/completions", _Completions(server, ChatBody), methods=["POST"]),
    ]
    handlers = dict.fromkeys((HTTPException, Error, FileNotFoundError), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers)
