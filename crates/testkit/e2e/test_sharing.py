"""A shared server through the official clients: TLS, batches that outlive crashes, and rate limits."""

import json
import os
import socket
import ssl
import subprocess
import time
from collections import Counter

import anthropic
import openai
import pytest
from conftest import BINARY, TINY, serving

LINES = 1000


def wait_for(read, is_done):
    deadline = time.monotonic() + 300
    while not is_done(value := read()):
        assert time.monotonic() < deadline, value
        time.sleep(0.02)
    return value


@pytest.fixture
def certificate(tmp_path):
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


def test_a_batch_over_tls_has_each_result_once_after_three_crashes(tmp_path, certificate):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = tmp_path / "config.yaml"
    config.write_text("tenants: [{name: search, api_key_env: SEARCH_KEY}]\nstore_config: {lease_s: 2}\n")
    command = [BINARY, "serve", TINY / "llama3", "--port", str(port), "--config", config, "--max-batch-size", "4"]
    command += ["--ssl-certfile", certificate[0], "--ssl-keyfile", certificate[1], "--log-level", "error"]
    environment = {**os.environ, "XDG_DATA_HOME": str(tmp_path), "SEARCH_KEY": "search-key"}

    def start():
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        assert "https://" in server.stdout.readline()
        return server

    def line(index):
        messages = [{"role": "user", "content": f"Question {index}"}]
        body = {"model": "llama3", "messages": messages, "max_tokens": 16 + index % 7, "ignore_eos": True}
        return json.dumps({"custom_id": f"id-{index}", "method": "POST", "url": "/v1/chat/completions", "body": body})

    http = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=certificate[0]))
    client = openai.OpenAI(
        base_url=f"https://127.0.0.1:{port}/v1",
        api_key="search-key",
        http_client=http,
        _strict_response_validation=True,
    )
    server = start()
    try:
        upload = client.files.create(file=("in.jsonl", "\n".join(map(line, range(LINES))).encode()), purpose="batch")
        batch = client.batches.create(input_file_id=upload.id, endpoint="/v1/chat/completions", completion_window="24h")
        for done in [100, 350, 600]:
            now = wait_for(
                lambda: client.batches.retrieve(batch.id), lambda now, done=done: now.request_counts.completed >= done
            )
            server.kill()
            server.communicate()
            assert now.status == "in_progress"
            server = start()
        batch = wait_for(lambda: client.batches.retrieve(batch.id), lambda now: now.status == "completed")
        results = [json.loads(text) for text in client.files.content(batch.output_file_id).text.splitlines()]
    finally:
        server.kill()
        server.communicate()

    assert Counter(result["custom_id"] for result in results) == Counter(f"id-{index}" for index in range(LINES))
    assert (batch.request_counts.completed, batch.request_counts.failed, batch.error_file_id) == (LINES, 0, None)
    for result in results:
        reply = openai.types.chat.ChatCompletion.model_validate(result["response"]["body"])
        assert reply.usage.completion_tokens == 16 + int(result["custom_id"].removeprefix("id-")) % 7


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_client_is_told_of_its_limit_and_backs_off(tmp_path, monkeypatch, api):
    """The limit allows a request every two seconds, which is longer than the clients' own first pause."""
    config = tmp_path / "config.yaml"
    config.write_text("tenants: [{name: team, api_key_env: TEAM_KEY, requests_per_minute: 30}]\n")
    monkeypatch.setenv("TEAM_KEY", "team-key")
    request = dict(model="any", max_tokens=1, messages=[{"role": "user", "content": "Hi"}])
    with serving(TINY / "llama3", "--config", config) as url:

        def send(max_retries):
            if api == "openai":
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="team-key", max_retries=max_retries)
                return client.chat.completions.with_raw_response.create(**request)
            client = anthropic.Anthropic(base_url=url, api_key="team-key", max_retries=max_retries)
            return client.messages.with_raw_response.create(**request)

        header = {"openai": "x-ratelimit-limit-requests", "anthropic": "anthropic-ratelimit-requests-limit"}[api]
        assert send(0).headers[header] == "30"
        with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as refusal:
            for _ in range(300):
                send(0)
        assert 1 <= int(refusal.value.response.headers["retry-after"]) <= 2
        # One retry is enough only if the client waits for as long as it is told to.
        for _ in range(2):
            assert send(1).status_code == 200
