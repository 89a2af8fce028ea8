"""Races servers of `/v1/embeddings` on loopback: passages per second, and the latency of one short query.

Each server is NAME=URL if it is running, or NAME=COMMAND with {port} in it, which is started for each of its turns and
runs alone. The order is reversed from round to round. Every server gets the same texts, and none gets a text twice.
The exit status is 1 if a server's vectors disagree with the first server's.
"""

import argparse
import base64
import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from statistics import median
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray
from passages import PASSAGE_TOKENS, text

QUERY_TOKENS = 10
WARM_UP_PASSAGES = 64
WARM_UP_QUERIES = 20
START_SECONDS = 120


@dataclass
class Turn:
    passages_per_second: float
    query_ms: float
    tokens: int
    vectors: NDArray[np.float32]


def connect(port: int) -> closing[HTTPConnection]:
    return closing(HTTPConnection("127.0.0.1", port, timeout=600))


def post(connection: HTTPConnection, body: bytes) -> bytes:
    connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    reply = response.read()
    if response.status != 200:
        raise ConnectionError(f"status {response.status}: {reply[:300]!r}")
    return reply


def request_body(args: argparse.Namespace, texts: str | list[str]) -> bytes:
    return json.dumps({"model": args.model, "input": texts, "encoding_format": args.encoding_format}).encode()


def wait_until_ready(args: argparse.Namespace, server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            with connect(port) as connection:
                post(connection, request_body(args, "ready"))
            return
        except ConnectionError:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def running(args: argparse.Namespace, target: str) -> Iterator[int]:
    """Gives the server's port."""
    if target.startswith("http://"):
        url = urlsplit(target)
        if url.hostname not in ("127.0.0.1", "localhost"):
            sys.exit(f"{target} is not on 127.0.0.1")
        yield url.port or 80
        return
    if "{port}" not in target:
        sys.exit(f"{target} is neither a URL nor a command with {{port}} in it")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = shlex.split(target.replace("{port}", str(port)))
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until_ready(args, server, port)
            yield port
        except OSError as error:
            log.seek(0)
            sys.exit(f"{target}: {error}\n{log.read()[-2000:].decode(errors='replace')}")
        finally:
            server.terminate()


def send_passages(args: argparse.Namespace, port: int, rng: random.Random, count: int) -> tuple[float, list[bytes]]:
    """The seconds taken, and the replies. They are parsed later, since the clients share the servers' cores."""
    passages = [text(rng, rng.randint(*PASSAGE_TOKENS)) for _ in range(count)]
    bodies = [request_body(args, passages[at : at + args.per_request]) for at in range(0, count, args.per_request)]

    def send(body: bytes) -> bytes:
        with connect(port) as connection:
            return post(connection, body)

    with ThreadPoolExecutor(args.clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(send, bodies))
        return time.perf_counter() - start, replies


def send_queries(args: argparse.Namespace, port: int, rng: random.Random, count: int) -> tuple[float, list[bytes]]:
    """The median seconds of queries sent one after another on one connection, and the replies."""
    seconds, replies = [], []
    with connect(port) as connection:
        for _ in range(count):
            body = request_body(args, text(rng, QUERY_TOKENS))
            start = time.perf_counter()
            replies.append(post(connection, body))
            seconds.append(time.perf_counter() - start)
    return median(seconds), replies


def unit_vectors(replies: list[bytes]) -> NDArray[np.float32]:
    items = [item for reply in replies for item in sorted(json.loads(reply)["data"], key=lambda item: item["index"])]
    rows = [item["embedding"] for item in items]
    rows = [np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in rows]
    vectors = np.array(rows, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def take_turn(args: argparse.Namespace, target: str, seed: str) -> Turn:
    rng = random.Random(seed)
    with running(args, target) as port:
        send_passages(args, port, rng, WARM_UP_PASSAGES)
        seconds, passages = send_passages(args, port, rng, args.passages)
        send_queries(args, port, rng, WARM_UP_QUERIES)
        query_seconds, queries = send_queries(args, port, rng, args.queries)
    vectors = unit_vectors(passages + queries)
    if len(vectors) != args.passages + args.queries:
        sys.exit(f"{target} gave {len(vectors)} vectors for {args.passages + args.queries} texts")
    tokens = sum(json.loads(reply)["usage"]["prompt_tokens"] for reply in passages)
    return Turn(args.passages / seconds, 1e3 * query_seconds, tokens, vectors)


def report(turns: dict[str, list[Turn]], min_cosine: float) -> bool:
    """Prints the medians over the rounds, and says whether all the servers agree with the first."""
    first = next(iter(turns.values()))
    first_rate = median(turn.passages_per_second for turn in first)
    do_agree = True
    print(f"\n{'':20}{'passages/s':>12}{'first is':>10}{'query ms':>10}{'least cosine':>14}")
    for name, own in turns.items():
        rate = median(turn.passages_per_second for turn in own)
        query_ms = median(turn.query_ms for turn in own)
        cosine = np.min([(ours.vectors * theirs.vectors).sum(axis=1) for ours, theirs in zip(own, first, strict=True)])
        agrees = bool(cosine >= min_cosine)
        do_agree &= agrees
        note = "" if agrees else "  DISAGREES"
        print(f"{name:20}{rate:12.1f}{first_rate / rate:9.2f}x{query_ms:10.2f}{cosine:14.6f}{note}")
    return do_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL|NAME=COMMAND")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="the name in the requests")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--per-request", type=int, default=32)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--encoding-format", choices=["base64", "float"], default="base64")
    parser.add_argument("--min-cosine", type=float, default=0.9995, help="servers in 8 bits need a lower one")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not all("=" in server for server in args.servers):
        parser.error("each server is NAME=URL or NAME=COMMAND")

    servers = [server.split("=", 1) for server in args.servers]
    turns: dict[str, list[Turn]] = {name: [] for name, _ in servers}
    if len(turns) < len(servers):
        parser.error("two servers have the same name")
    for number in range(args.rounds):
        for name, target in reversed(servers) if number % 2 else servers:
            turn = take_turn(args, target, f"{args.seed} {number}")
            turns[name].append(turn)
            print(
                f"round {number + 1}, {name}: {turn.passages_per_second:.1f} passages/s ({turn.tokens} tokens), "
                f"{turn.query_ms:.2f} ms a query",
                flush=True,
            )
    sys.exit(0 if report(turns, args.min_cosine) else 1)


if __name__ == "__main__":
    main()
