"""The clients of the soak test: good, slow, vanishing and wrong ones, on every generating route."""

import http.client
import json
import random
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

CHAT = "/v1/chat/completions"
# The server is given these, so that a stall of STALL_S is past them.
TIMEOUT_S = 2
STALL_S = 12
WORDS = "the a river stone light engine cache quick seven blue naïve 日本 🦀 <|im_end|> and of walks".split()
# Each tenant's share of the clients. A tenant's key is its name.
TENANTS = {"large": 6, "small": 1, "limited": 3}
# The rarer clients ask for this priority, which gets them past a full queue.
URGENT = 0.9
HUGE = json.dumps({"priority": URGENT, "messages": [{"role": "user", "content": "word " * 2**20}]}).encode()


@dataclass
class Result:
    """`fault` is empty if the client was treated as it should be. `is_heard` says that the log must have its id."""

    id: str
    tenant: str
    outcome: str = ""
    fault: str = ""
    is_heard: bool = True

    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.id, "authorization": f"Bearer {self.tenant}"}


class Connection(http.client.HTTPConnection):
    """Its receive buffer is small, so that the server soon notices a client that does not read."""

    def connect(self) -> None:
        self.sock = socket.socket()
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.sock.settimeout(300)
        self.sock.connect((self.host, self.port))


def work(rng: random.Random, stream: bool) -> tuple[str, dict[str, Any], str]:
    """A path, a body, and what a whole reply to it must contain."""
    text = "Shared opening words. " * rng.choice([0, 12]) + " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    tokens, messages = rng.randint(1, 24), [{"role": "user", "content": text}]
    shared = {"stream": stream, "max_tokens": tokens, "priority": rng.choices([0.1, 0.5, URGENT], [20, 79, 1])[0]}
    tool = {"name": "f", "parameters": {"properties": {"a": {"enum": [rng.randint(0, 9)]}}, "required": ["a"]}}
    extras: list[dict[str, Any]] = [
        {},
        {"n": 2, "stop": ["the", "."]},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"function": tool}], "tool_choice": "required"},
    ]
    routes: list[tuple[str, dict[str, Any], str, str]] = [
        (CHAT, {"messages": messages, **rng.choice(extras)}, '"usage"', "data: [DONE]"),
        ("/v1/completions", {"prompt": text, "logprobs": 2}, '"usage"', "data: [DONE]"),
        ("/v1/responses", {"input": text, "max_output_tokens": tokens}, '"output_tokens"', '"output_tokens"'),
        ("/v1/messages", {"messages": messages}, '"stop_reason"', "event: message_stop"),
        ("/v2/models/tensorrt_llm/generate" + "_stream" * stream, {"text_input": text}, "text_output", "text_output"),
    ]
    path, body, *ends = rng.choice(routes)
    return path, {**shared, **body}, ends[stream]


def post(connection: Connection, result: Result, path: str, body: dict[str, Any] | bytes) -> None:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, data, result.headers())


def answer(connection: Connection, result: Result, *expected: int) -> http.client.HTTPResponse:
    response = connection.getresponse()
    result.outcome = str(response.status)
    if response.status not in expected and not (response.status == 429 and response.getheader("retry-after")):
        result.fault = f"{response.status} {response.read(300)!r}"
    return response


def finish(connection: Connection, result: Result, end: str, pause: float) -> None:
    response, body = answer(connection, result, 200), b""
    while piece := response.read1(256 if pause else 65536):
        body += piece
        time.sleep(pause)
    # An error is an object, or Triton's string. The token "error" can also be a key of `top_logprobs`, with a number.
    has_error = b'"error":{' in body or b'{"error":"' in body
    if response.status == 200 and (end.encode() not in body or has_error):
        result.fault = f"the reply is not whole: {body[-300:]!r}"


def good(connection: Connection, result: Result, rng: random.Random) -> None:
    path, body, end = work(rng, stream=rng.random() < 0.5)
    post(connection, result, path, body)
    finish(connection, result, end, pause=0)


def slow_reader(connection: Connection, result: Result, rng: random.Random) -> None:
    path, body, end = work(rng, stream=True)
    post(connection, result, path, body)
    finish(connection, result, end, pause=0.01)


def vanishing(connection: Connection, result: Result, rng: random.Random) -> None:
    """Leaves before its request is read, while it waits, or in the middle of its reply."""
    path, body, _ = work(rng, stream=rng.random() < 0.5)
    post(connection, result, path, {**body, "max_tokens": 500, "ignore_eos": True})
    time.sleep(rng.choice([0, 0.01, 1, 5]) * rng.random())
    result.outcome, result.is_heard = "left", False


def stalled_reader(connection: Connection, result: Result, rng: random.Random) -> None:
    """Asks for far more than the buffers hold, and reads only the headers until the server should have given up."""
    body = {"prompt": "Go " * 120, "echo": True, "logprobs": 20, "max_tokens": 8000, "ignore_eos": True}
    post(connection, result, "/v1/completions", {**body, "stream": True, "priority": URGENT})
    response = answer(connection, result, 200)
    if response.status == 200:
        # Once its first event has begun it has left the queue.
        while not (line := response.readline(256)).startswith(b"data:"):
            if not line:
                raise http.client.IncompleteRead(line)
        time.sleep(STALL_S)
        try:
            response.read()
            result.fault = "it was not dropped"
        except (OSError, http.client.IncompleteRead):
            result.outcome = "dropped"


def stalled_sender(connection: Connection, result: Result, rng: random.Random) -> None:
    connection.request("POST", CHAT, b"{", {**result.headers(), "content-length": "99"})
    answer(connection, result, 408).read()


def wrong(connection: Connection, result: Result, rng: random.Random) -> None:
    path, body, _ = work(rng, stream=True)
    cases: list[dict[str, Any] | bytes] = [
        json.dumps(body).encode()[: rng.randint(0, 40)],
        rng.randbytes(100),
        b"[" * 10_000,
        {**body, "temperature": "hot"},
        {**body, "n": 10**6},
        {**body, "stop_token_ids": [10**9]},
    ]
    post(connection, result, path, rng.choice(cases))
    answer(connection, result, 400).read()


def huge_prompt(connection: Connection, result: Result, rng: random.Random) -> None:
    post(connection, result, CHAT, HUGE)
    answer(connection, result, 400).read()


Client = Callable[[Connection, Result, random.Random], None]
SHARES: dict[Client, float] = {
    good: 72.7,
    slow_reader: 6,
    vanishing: 10,
    stalled_reader: 0.1,
    stalled_sender: 1,
    wrong: 10,
    huge_prompt: 0.2,
}


def places_left(address: str, wanted: int) -> int:
    """How many of so many long streams are let in at once."""
    with ExitStack() as stack:
        statuses = []
        for _ in range(wanted):
            connection = stack.enter_context(closing(Connection(address)))
            post(
                connection,
                Result(uuid.uuid4().hex, "large"),
                "/v1/completions",
                {"prompt": "Go", "ignore_eos": True, "stream": True},
            )
            statuses.append(stack.enter_context(connection.getresponse()).status)
    return statuses.count(200)


def visit(address: str, rng: random.Random) -> tuple[str, Result]:
    """One request by a client of a random kind and tenant."""
    (client,) = rng.choices(list(SHARES), list(SHARES.values()))
    (tenant,) = rng.choices(list(TENANTS), list(TENANTS.values()))
    result = Result(uuid.uuid4().hex, tenant)
    with closing(Connection(address)) as connection:
        try:
            client(connection, result, rng)
        except (OSError, http.client.HTTPException) as error:
            result.fault = repr(error)
    return client.__name__, result
