"""The schemas that Pydantic and Zod write: each is served, allows its example, and gets only valid replies."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import shutil
import subprocess
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import openai
import pydantic
import pytest
from conftest import TINY, post, serving
from pydantic import Field

ZOD_PACKAGES = ["zod@4.6.7", "zod-to-json-schema@3.25.2"]
# No grammar can enforce these whole, so with `strict` they are refused.
NEVER_STRICT = {"pydantic set", "zod3 set", "zod4 duration"}


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tricks: int = 0


class Tree(pydantic.BaseModel):
    children: list["Tree"] = Field(description="A keyword beside a reference.")
    parent: "Tree | None" = None


PYDANTIC_TYPES = {
    "string": (Annotated[str, Field(min_length=1, max_length=20)], "text"),
    "pattern": (Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")], "AB-12"),
    "integer": (pydantic.PositiveInt, 12),
    "float": (Annotated[float, Field(ge=0, lt=1)], 0.25),
    "decimal": (decimal.Decimal, "-1.50"),
    "short decimal": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "1.50"),
    "bytes": (bytes, "abc"),
    "path": (pathlib.Path, "/tmp/a b"),
    "uuid": (uuid.UUID, "123e4567-e89b-42d3-a456-426614174000"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "date": (datetime.date, "2024-02-29"),
    "datetime": (datetime.datetime, "2024-02-29T10:30:00+01:00"),
    "time": (datetime.time, "10:30:00Z"),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "url": (pydantic.HttpUrl, "https://example.org/a?b=c"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.1"),
    "any address": (pydantic.IPvAnyAddress, "2001:db8::1"),
    "secret": (pydantic.SecretStr, "hush"),
    "json": (pydantic.Json[list[int]], "[1]"),
    "enum": (Color, "green"),
    "literal": (Literal[1, "a", None], None),
    "optional": (int | None, None),
    "list": (Annotated[list[bool], Field(min_length=1, max_length=3)], [True]),
    "set": (set[bool], [True]),
    "tuple": (tuple[str, int], ["a", 1]),
    "dict": (dict[str, bool], {"a": True}),
    "enum keys": (dict[Color, bool], {"red": True}),
    "uuid keys": (dict[uuid.UUID, bool], {"123e4567-e89b-42d3-a456-426614174000": True}),
    "pattern keys": (dict[Annotated[str, Field(pattern="^x")], bool], {"xy": True}),
    "tagged": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "tricks": 2}),
    "recursive": (Tree, {"children": [{"children": []}], "parent": None}),
    "any": (Any, [1, {"a": None}]),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each is a name, a schema, and an object that matches it."""
    folder = tmp_path_factory.mktemp("zod")
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, *ZOD_PACKAGES], check=True)
    script = shutil.copy(pathlib.Path(__file__).with_name("zod_schemas.mjs"), folder)
    cases = json.loads(subprocess.run(["node", script], check=True, capture_output=True).stdout)
    for name, (annotation, example) in PYDANTIC_TYPES.items():
        schema = pydantic.create_model("Answer", value=(annotation, ...)).model_json_schema()
        cases.append([f"pydantic {name}", schema, example])
    return [(name, schema, {"value": example}) for name, schema, example in cases]


def ask(url, schema, strict, **options):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        messages = [{"role": "user", "content": "Hi"}]
        return client.chat.completions.create(
            model="any", messages=messages, response_format=response_format, **options
        )


def test_each_schema_lets_the_model_write_its_example(cases):
    replies = [json.dumps(example) for _, _, example in cases]
    with serving(replies=replies) as url:
        for (name, schema, _), reply in zip(cases, replies, strict=True):
            assert ask(url, schema, False, max_tokens=200).choices[0].message.content == reply, name


def test_a_random_model_writes_only_what_a_validator_accepts(cases):
    refused, endless = set(), set()
    with serving(TINY / "llama3") as url:
        # Left alone, a random model hardly ever ends a string or a list.
        closers = {post(f"{url}/tokenize", {"prompt": text})["tokens"][-1]: 6 for text in '"]}@/'}
        quote = post(f"{url}/tokenize", {"prompt": '"'})["tokens"][-1]
        for name, schema, _ in cases:
            try:
                replies = [
                    ask(url, schema, True, max_tokens=150, n=4, seed=1, logit_bias=bias)
                    for bias in (closers, {**closers, quote: 30})
                ]
            except openai.BadRequestError:
                refused.add(name)
                continue
            choices = [choice for reply in replies for choice in reply.choices]
            finished = [json.loads(choice.message.content) for choice in choices if choice.finish_reason == "stop"]
            if not finished:
                endless.add(name)
            for value in finished:
                jsonschema.validate(value, schema)
    assert (refused, endless) == (NEVER_STRICT, set())
