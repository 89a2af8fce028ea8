"""Schemathesis against `/openapi.json`, on tiny models. HILT_SCHEMATHESIS_EXAMPLES makes it search longer."""

import os
import re
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import schemathesis
from conftest import TINY, serving

EXAMPLES = int(os.environ.get("HILT_SCHEMATHESIS_EXAMPLES", 15))
GENERATING = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v2/models/{name}/generate"]


@pytest.fixture(scope="module")
def document():
    models = [TINY / name for name in ["llama3", "pooling/bert_mean", "pooling/bert_reranker"]]
    with serving(*models, "--max-seq-len", "512", "--threads", "1") as url:
        yield f"{url}/openapi.json"


def test_every_route_answers_as_documented(document, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        document,
        "--seed=1",
        f"--max-examples={EXAMPLES}",
    ]
    # A schema cannot say all that makes a request valid, such as that a token is in the vocabulary.
    command += ["--exclude-checks=positive_data_acceptance", "--phases=examples,coverage,fuzzing", "--no-color"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("path", GENERATING)
def test_random_bodies_that_reach_the_engine_are_answered_as_documented(document, path):
    """Most random bodies are refused, so each is mended in the field that is blamed, until it is served."""
    operation, served = schemathesis.openapi.from_url(document)[path]["POST"], []
    example = operation.definition.raw["requestBody"]["content"]["application/json"]["example"]

    @hypothesis.given(operation.as_strategy())
    @hypothesis.settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    def check(case):
        body, last = {**example, **case.body}, None
        while body != last:
            response = operation.Case(path_parameters={"name": "tensorrt_llm"}, body=body).call()
            assert response.status_code < 500, (body, response.text)
            operation.validate_response(response)
            if response.status_code == 200:
                return served.append(body)
            blamed = re.search(r'"(?:message|error)":"(\w*)', response.text).group(1)
            body, last = example | {key: value for key, value in body.items() if key != blamed}, body

    check()
    assert len(served) > EXAMPLES / 3
