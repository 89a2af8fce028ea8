"""Schemathesis against `/openapi.json`, on a tiny model. HILT_SCHEMATHESIS_EXAMPLES makes it search longer."""

import os
import re

import hypothesis
import pytest
import schemathesis
from conftest import TINY, serving
from schemathesis.specs.openapi.checks import positive_data_acceptance

EXAMPLES = int(os.environ.get("HILT_SCHEMATHESIS_EXAMPLES", 15))


@pytest.fixture(scope="module")
def document():
    with serving(TINY / "llama3", "--max-seq-len", "128", "--threads", "1") as url:
        config = {"parameters": {"path.name": "tensorrt_llm"}, "phases": {"stateful": {"enabled": False}}}
        yield schemathesis.openapi.from_url(f"{url}/openapi.json", config=schemathesis.Config.from_dict(config))


schema = schemathesis.pytest.from_fixture("document")


@schema.parametrize()
@hypothesis.settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None)
def test_no_request_fails_the_server_and_every_reply_is_as_documented(case):
    # A schema cannot say all that makes a request valid, such as that a token is in the vocabulary.
    response = case.call_and_validate(excluded_checks=[positive_data_acceptance])

    # So most random bodies are refused. Mending the field that is blamed, over and over, gets them to the engine.
    media = case.operation.definition.raw.get("requestBody", {}).get("content", {}).get("application/json", {})
    while response.status_code == 400 and isinstance(case.body, dict):
        blamed = re.search(r'"(?:message|error)":"(\w+)', response.text).group(1)
        mended = {key: value for key, value in case.body.items() if key != blamed}
        mended |= {key: value for key, value in media["example"].items() if key == blamed}
        if mended == case.body:
            break
        case = case.operation.Case(path_parameters=case.path_parameters, body=mended)
        response = case.call()
        assert response.status_code < 500, (mended, response.text)
        case.operation.validate_response(response)
