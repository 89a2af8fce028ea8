"""Starts the real binary on a real model. HILT_BINARY and HILT_E2E_MODEL choose others."""

import os
import re
import subprocess
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).parents[3]
BINARY = os.environ.get("HILT_BINARY", ROOT / "target/debug/hilt")
MODEL = os.environ.get("HILT_E2E_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def model():
    return MODEL


@pytest.fixture(scope="session")
def url():
    with subprocess.Popen([BINARY, "serve", MODEL, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = re.search(r"http://\S+", server.stdout.readline())
            assert ready, "the server did not start"
            yield ready.group()
        finally:
            server.terminate()
        assert server.wait(timeout=60) == 0


@pytest.fixture(scope="session")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client
