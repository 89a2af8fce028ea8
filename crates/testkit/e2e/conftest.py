"""Starts the real binary. HILT_BINARY and HILT_E2E_MODEL choose another binary and model."""

import json
import os
import re
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).parents[3]
BINARY = os.environ.get("HILT_BINARY", ROOT / "target/debug/hilt")
DEV_BINARY = ROOT / "target/debug/hilt-dev"
MODEL = os.environ.get("HILT_E2E_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY = ROOT / "crates/testkit/models"


@contextmanager
def serving(*args, replies=None, program=BINARY):
    """Gives the URL of `hilt serve ARGS`, with an empty store. With `replies`, the fake backend says those."""
    binary = [DEV_BINARY, "serve", "--backend", "fake"] if replies else [program, "serve"]
    command = [*binary, "--port", "0", *args]
    script = {"HILT_FAKE_REPLIES": json.dumps(replies)} if replies else {}
    with (
        tempfile.TemporaryDirectory() as data,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env={**os.environ, **script, "XDG_DATA_HOME": data}
        ) as server,
    ):
        try:
            ready = re.search(r"http://\S+", server.stdout.readline())
            log.seek(0)
            assert ready, log.read().decode()
            yield ready.group()
        finally:
            server.terminate()
        assert server.wait(timeout=60) == 0


def post(url, body):
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


def prompt_text(url, request):
    """The prompt that a chat request would be given."""
    return post(f"{url}/detokenize", {"tokens": post(f"{url}/tokenize", request)["tokens"]})["prompt"]


def skip_without_hub(model=MODEL):
    """Asked of another client than Hilt's, so that a fault in Hilt's downloads fails and does not skip."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(f"{endpoint}/{model}/resolve/main/config.json", timeout=60).close()
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def model():
    return MODEL


@pytest.fixture(scope="session")
def url():
    if not Path(MODEL).is_dir():
        skip_without_hub()
    with serving(MODEL) as url:
        yield url


@pytest.fixture(scope="session")
def strict(url):
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="session")
def client(url):
    """Not strict: OpenAI's own types forbid the nulls that its own completions have."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client
