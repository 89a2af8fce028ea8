"""Starts the real binary on a real model. HILT_BINARY and HILT_E2E_MODEL choose others."""

import os
import re
import subprocess
import urllib.request
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).parents[3]
BINARY = os.environ.get("HILT_BINARY", ROOT / "target/debug/hilt")
MODEL = os.environ.get("HILT_E2E_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def model():
    return MODEL


def skip_without_hub():
    """Asked of another client than Hilt's, so that a fault in Hilt's downloads fails and does not skip."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(f"{endpoint}/{MODEL}/resolve/main/config.json", timeout=60).close()
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    if not Path(MODEL).is_dir():
        skip_without_hub()
    log = tmp_path_factory.mktemp("hilt") / "log"
    command = [BINARY, "serve", MODEL, "--port", "0"]
    with log.open("w") as stderr, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as server:
        try:
            ready = re.search(r"http://\S+", server.stdout.readline())
            assert ready, log.read_text()
            yield ready.group()
        finally:
            server.terminate()
        assert server.wait(timeout=60) == 0


@pytest.fixture(scope="session")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client
