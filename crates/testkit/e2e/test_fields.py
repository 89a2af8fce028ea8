"""The table of request fields that `tests/fields.rs` runs has every field of the official clients' request types."""

import json
import typing

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from conftest import ROOT
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

TABLE = json.loads((ROOT / "crates/testkit/tests/fields.json").read_text())
# Their insides are the client's own JSON, or are what a skipped image or file has.
FREE_FORM = {"tools.input_schema", "messages.content.source", "messages.content.content.source"}
# The same blocks, tools or formats can be in these second places, and are read there by the same code.
SECOND_PLACES = {"input.tools", "input.text.format", "messages.content.content.content", "tools.tools.format"}


class Coverage:
    """What the table says of one route."""

    def __init__(self, route):
        self.sent = set()
        self.kinds = set()
        # Refused or ignored as a whole, whatever is inside.
        self.whole = FREE_FORM | SECOND_PLACES
        for section, rows in TABLE.items():
            for row in rows:
                if route not in row.get("only_on", route).split():
                    continue
                if section == "honoured" and route not in row.get("on", route).split():
                    self.whole |= set(row["send"])
                elif section == "honoured":
                    self.add("", row["send"])
                elif section == "refused_inside":
                    # The other rows of that section refuse a bad value of a field that is honoured.
                    self.whole |= {row["field"]} if "." in row["field"] else set()
                else:
                    self.whole |= set(row["fields"].split())

    def add(self, path, value):
        if isinstance(value, list):
            for item in value:
                self.add(path, item)
        elif isinstance(value, dict):
            self.kinds.add((path, str(value.get("type"))))
            for name, inner in value.items():
                self.sent.add(join(path, name))
                self.add(join(path, name), inner)

    def missing(self, path, fields):
        """The fields of a TypedDict that the table lacks."""
        hints = get_type_hints(fields)
        kinds = literals(hints.get("type"))
        is_one_of_several = kinds and any(place == path and kind != "None" for place, kind in self.kinds)
        if is_one_of_several and not any((path, kind) in self.kinds for kind in kinds):
            # A hosted tool, an image or the like: its kind is refused, or skipped as the docs say.
            return
        for name, hint in hints.items():
            inner_path = join(path, name)
            if inner_path not in self.sent | self.whole:
                yield inner_path
            elif inner_path not in self.whole:
                for inner in typed_dicts(hint):
                    yield from self.missing(inner_path, inner)


def join(path, name):
    return f"{path}.{name}" if path else name


def typed_dicts(hint):
    if is_typeddict(hint):
        return [hint]
    return [found for argument in typing.get_args(hint) for found in typed_dicts(argument)]


def literals(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [found for argument in typing.get_args(hint) for found in literals(argument)]


@pytest.mark.parametrize(
    ("route", "request_type"),
    [
        ("chat", chat_create_params.CompletionCreateParamsStreaming),
        ("completions", completion_create_params.CompletionCreateParamsStreaming),
        ("responses", response_create_params.ResponseCreateParamsStreaming),
        ("messages", message_create_params.MessageCreateParamsStreaming),
        ("messages", beta_message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_the_table_has_every_field(route, request_type):
    assert sorted(set(Coverage(route).missing("", request_type))) == []


def test_a_new_field_is_noticed():
    class Function(typing.TypedDict):
        name: str
        novelty: str

    class Tool(typing.TypedDict):
        type: typing.Literal["function"]
        function: Function

    class Request(typing.TypedDict):
        tools: list[Tool]
        invention: int

    assert list(Coverage("chat").missing("", Request)) == ["tools.function.novelty", "invention"]
