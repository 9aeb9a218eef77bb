"""`tercel serve` on loopback, with OpenAI's client."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvicorn

import tercel
from tercel.llm import scheduler
from tercel.llm.commands import _listen
from tercel.llm.server import create_app
from tests.support import tiny_decoders as tiny
from tests.support.harness import ROOT, assert_refused, run

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls plain completions so
HELLO = [{"role": "user", "content": "Hello"}]
SAYING = 'Olá €,"\r'
COMMAND = sys.executable, "-m", "tercel", "serve", "--provider=cpu", "--threads=1"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT / "python")}


def client_for(port, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct)


def send(port, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def ask(*arguments, **headers):
    with contextlib.closing(send(*arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, **limits):
    with _listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(model, **limits), log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("serve") / "reciter", table=tiny.reciting(SAYING))


@pytest.fixture(scope="module")
def port(reciter):
    with serving(
        tercel.LanguageModel(reciter, ["cpu"], threads=1, max_batch=2), max_queue=2, max_body_bytes=2000
    ) as port:
        yield port


def test_chat_completions_streamed_or_not(port):
    client = client_for(port)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("reciter").id] == ["reciter"]
    answer = client.chat.completions.create(model="reciter", messages=HELLO)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", SAYING, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (23, len(SAYING.encode()) + 1)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    streaming = {"stream": True, "stream_options": {"include_usage": True}, "frequency_penalty": 0}
    *chunks, last = client.chat.completions.create(model="any", messages=parts, max_completion_tokens=5, **streaming)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Olá "
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (28, 22)


def test_completions_of_several_prompts(port):
    create = client_for(port).completions.create
    answer = create(model="reciter", prompt=["O", "x"], n=2, stop="€,")
    texts = [(choice.text, choice.finish_reason) for choice in answer.choices]
    assert texts == [("lá ", "stop")] * 2 + [("z" * 16, "length")] * 2
    assert "".join(chunk.choices[0].text for chunk in create(model="reciter", prompt=[10], stream=True)) == SAYING


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "x" * 700, "stream": True}, 400, "the prompt has 700 tokens, but the context length is 640"),
        ({"prompt": [1, 999]}, 400, "the vocabulary has 258"),
        ({"prompt": [2**70]}, 400, "token ids"),
        ({"prompt": []}, 400, "the prompt is empty"),
        ({"prompt": "x", "temperature": -1}, 400, "temperature"),
        ({"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "x", "presence_penalty": 1}, 400, "presence_penalty is not supported"),
        ({"prompt": "x", "n": 10**9}, 400, "the limit is 4"),
        (b'{"prompt": ', 400, "Invalid JSON"),
        ({"prompt": "x" * 2000}, 413, "larger than 2000 bytes"),
        ([b" " * 900] * 3, 413, "larger than 2000 bytes"),
    ],
)
def test_bad_requests_name_their_cause(port, body, status, message):
    given, answer = ask(port, "/v1/completions", body)
    assert (given, message in answer["error"]["message"]) == (status, True), answer
    assert ask(port, "/health")[1]["requests"] == 0


def test_web_pages_need_a_key(port):
    assert ask(port, "/v1/completions", {"prompt": "x"}, Origin="http://page.example")[0] == 403


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_request(reciter, monkeypatch):
    step, may_step = scheduler.Scheduler._step, threading.Event()
    monkeypatch.setattr(scheduler.Scheduler, "_step", lambda self: may_step.wait(0.01) and step(self))
    model = tercel.LanguageModel(reciter, ["cpu"], threads=1)
    with serving(model, max_queue=1) as port:
        bodies = [{"prompt": "x", "max_tokens": 600, "stream": stream} for stream in (True, False)]
        connections = [send(port, "/v1/completions", body) for body in bodies]
        wait_until(lambda: len(model._scheduler._running) == 2)
        assert ask(port, "/v1/completions", bodies[0])[0] == 429
        for connection in connections:
            connection.close()
        wait_until(lambda: not model._scheduler._running)
        may_step.set()
        assert ask(port, "/v1/completions", {"prompt": "x"})[0] == 200


def test_the_command_serves_concurrent_requests_behind_a_key(tmp_path):
    model = tercel.LanguageModel(tiny.write_folder(tmp_path), ["cpu"], threads=1)
    prompts = [f"Prompt {'x' * number}" for number in range(12)]
    expected = ["".join(model.complete(prompt, max_new_tokens=40)) for prompt in prompts]
    environment = ENVIRONMENT | {"TERCEL_API_KEY": "sesame"}
    with subprocess.Popen(
        [*COMMAND, tmp_path, "--port=0"], env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            port = int(re.search(r"16 requests at once .* http://127\.0\.0\.1:(\d+)/v1", server.stderr.readline())[1])
            with pytest.raises(openai.AuthenticationError):
                client_for(port, "wrong").models.list()
            create = client_for(port, "sesame").completions.create
            with ThreadPoolExecutor(len(prompts)) as pool:
                answers = pool.map(lambda prompt: create(model="", prompt=prompt, max_tokens=40), prompts)
                assert [answer.choices[0].text for answer in answers] == expected
            assert_refused(run(*COMMAND, tmp_path, f"--port={port}", env=ENVIRONMENT), "cannot listen", port)
        finally:
            server.send_signal(signal.SIGINT)
        assert server.stderr.read() == ""
