"""The conversations that each checkpoint is run on."""

from itertools import product
from typing import Any

Json = dict[str, Any]

# A case ends with the first of these questions whose greedy reply has no near tie.
QUESTIONS = [
    f"{start} the {thing}{end}"
    for start, thing, end in product(
        ["Where is", "What colour is", "How big is", "What is behind"],
        ["circle", "box", "line", "corner", "edge", "middle", "top", "left side"],
        ["?", " here?", " now?", ", please?"],
    )
]


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def image(name: str) -> Json:
    return {"type": "image", "picture": name}


def message(role: str, *parts: Json) -> Json:
    return {"role": role, "content": list(parts)}


def one_image(question: str) -> list[Json]:
    return [message("user", image("landscape.png"), text(question))]


def two_images(question: str) -> list[Json]:
    return [
        message("system", text("You describe pictures.")),
        message("user", text("This is the first picture. "), image("portrait.png"), text(" What is in it?")),
        message("assistant", text("There are boxes, circles and thin lines.")),
        message("user", text("Here is the second."), image("landscape.png"), text(question)),
    ]


def text_only(question: str) -> list[Json]:
    return [message("user", text(f"Think of a picture of some shapes. {question}"))]


CASES = [one_image, two_images, text_only]
