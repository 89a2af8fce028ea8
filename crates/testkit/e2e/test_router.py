"""Replicas, and prefill and decode on separate workers, behind the real vllm-router."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import anthropic
import openai
import pytest
from conftest import BINARY, ROOT, TINY, serving

sys.path.append(str(ROOT / "crates/testkit/benches"))
from router import WORKER_CONFIG, free_port, routing  # noqa: E402

MODEL = TINY / "llama3"
HELLO = [{"role": "user", "content": "Hello"}]
CLIENTS = 6


class Replica:
    """Replies name it as their model."""

    def __init__(self, name, folder):
        self.name, self.folder, self.port = name, folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        flags = ["--port", str(self.port), "--served-model-name", self.name, "--threads", "1", "--log-level", "error"]
        files = ["--config", self.folder / "config.yaml", "--store", f"sqlite://{self.folder}/store.db"]
        self.process = subprocess.Popen([BINARY, "serve", MODEL, *flags, *files], stdout=subprocess.PIPE)
        assert b"ready" in self.process.stdout.readline()

    def stop(self, how):
        self.process.send_signal(how)
        self.process.communicate(timeout=120)
        return self.process.returncode


@pytest.fixture
def replicas(tmp_path):
    # The router drops a worker after three failed checks, a second apart.
    (tmp_path / "config.yaml").write_text("serve_drain_delay_s: 6\nserve_graceful_shutdown_timeout_s: 60")
    with ExitStack() as stack:
        both = [Replica(name, tmp_path) for name in "ab"]
        for replica in both:
            stack.callback(lambda replica=replica: replica.process.poll() is None and replica.stop(signal.SIGKILL))
        yield (
            both,
            stack.enter_context(routing("--policy", "round_robin", "--worker-urls", *(each.url for each in both))),
        )


@dataclass
class Attempt:
    started: float
    replica: str | None = None
    is_whole: bool = False


def stream(url, path, tokens, attempt):
    body = {"model": "any", "stream": True, "ignore_eos": True}
    if "chat" in path:
        body, end = {**body, "messages": HELLO, "max_tokens": tokens}, b'"finish_reason":"length"'
    else:
        body, end = {**body, "input": "Hello", "max_output_tokens": tokens}, b"event: response.incomplete"
    request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            for line in response:
                if model := re.search(rb'"model":"(\w+)"', line):
                    attempt.replica = model[1].decode()
                attempt.is_whole |= end in line
    except Exception as error:
        print(attempt, repr(error))


@contextmanager
def load(url, paths, tokens):
    """Clients that each stream one request after another. Gives the list of their attempts."""
    attempts, is_over = [], threading.Event()

    def client(path):
        while not is_over.is_set():
            attempts.append(attempt := Attempt(time.monotonic()))
            stream(url, path, tokens, attempt)

    threads = [threading.Thread(target=client, args=[paths[index % len(paths)]]) for index in range(CLIENTS)]
    for thread in threads:
        thread.start()
    try:
        yield attempts
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def wait_until_served(attempts, replica, count=3):
    """Until it has finished this many requests that start from now on."""
    now = time.monotonic()
    while sum(each.is_whole and each.replica == replica.name and each.started > now for each in attempts) < count:
        assert time.monotonic() < now + 120, f"{replica.name} serves nothing"
        time.sleep(0.05)


def test_killing_a_replica_fails_only_what_was_in_flight_on_it(replicas):
    (doomed, survivor), url = replicas
    with load(url, ["/v1/chat/completions"], 3000) as attempts:
        deadline = time.monotonic() + 120
        while {each.replica for each in attempts if not each.is_whole} != {doomed.name, survivor.name}:
            assert time.monotonic() < deadline, "both are never streaming at once"
            time.sleep(0.001)
        doomed.stop(signal.SIGKILL)
        killed = time.monotonic()
        wait_until_served(attempts, survivor, CLIENTS)
    failed = [each for each in attempts if not each.is_whole]
    print(f"{len(failed)} of {len(attempts)} failed")
    assert failed and all(each.replica != survivor.name and each.started < killed for each in failed), failed


def test_a_rolling_restart_fails_nothing(replicas):
    both, url = replicas
    # The router never retries Responses, so those show any request that is sent to a stopped replica.
    with load(url, ["/v1/chat/completions", "/v1/responses"], 400) as attempts:
        for replica in both:
            wait_until_served(attempts, replica)
            assert replica.stop(signal.SIGTERM) == 0
            replica.start()
            wait_until_served(attempts, replica)
    print(f"{len(attempts)} requests")
    assert all(each.is_whole for each in attempts)


def counter(url, name):
    text = urllib.request.urlopen(f"{url}/metrics").read().decode()
    return sum(map(float, re.findall(rf"^trtllm_{name}\{{.*\}} (\S+)$", text, re.MULTILINE)))


@pytest.mark.parametrize("policy", ["round_robin", "cache_aware"])
def test_split_workers_give_a_single_servers_text(tmp_path, policy):
    (tmp_path / "worker.yaml").write_text(WORKER_CONFIG)

    def texts(url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        # Each starts differently, so that none finds another's blocks in the cache.
        chat, completion, response, message = (f"{start} " + "Some words to fill blocks. " * 30 for start in "abcd")
        chunks = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": chat}], max_tokens=40, seed=5, stream=True
        )
        yield "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        yield client.completions.create(model="any", prompt=completion, max_tokens=40, seed=5).choices[0].text
        yield client.responses.create(model="any", input=response, max_output_tokens=40, temperature=0).output_text
        messages = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
        asked = {"messages": [{"role": "user", "content": message}], "extra_body": {"temperature": 0}}
        yield messages.create(model="any", max_tokens=40, **asked).content[0].text

    with (
        serving(MODEL) as alone,
        serving(MODEL, "--config", tmp_path / "worker.yaml") as context,
        serving(MODEL, "--config", tmp_path / "worker.yaml") as generation,
        routing("--policy", policy, "--vllm-pd-disaggregation", "--prefill", context, "--decode", generation) as url,
    ):
        prompts = computed = 0
        for got, expected in zip(texts(url), texts(alone), strict=True):
            assert got == expected and got
            prompts, before = counter(generation, "prompt_tokens_total"), (prompts, computed)
            computed = prompts - counter(generation, "prompt_cached_tokens_total")
            assert prompts - before[0] > 100 and 1 <= computed - before[1] <= 32
        assert counter(generation, "kv_transfer_recomputed_total") == counter(context, "kv_transfer_kept_bytes") == 0
