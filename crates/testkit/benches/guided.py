"""What guided decoding costs a request and its neighbour. Usage: guided.py URL [ROUNDS]

Each round decodes with and without a schema, back to back, so that drift in the machine's speed hits both.
"""

import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

TOKENS = 128
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "role": {"enum": ["engineer", "teacher", "nurse"]},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
# Too many items to finish, so every token has a real mask.
FORMAT = {"type": "json", "schema": {"type": "array", "items": PERSON, "minItems": 100}}


def speed(url: str, is_guided: bool) -> float:
    """Tokens a second, over a whole request."""
    body = {
        "prompt": "Some people, in JSON:",
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "seed": 1,
        "response_format": FORMAT if is_guided else None,
    }
    start = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        tokens: int = json.load(response)["usage"]["completion_tokens"]
    return tokens / (time.perf_counter() - start)


def main() -> None:
    url, rounds = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 5
    speed(url, True)
    # The first request of each group is the one that is timed.
    cases = {
        "alone": [True],
        "free, beside a guided one": [False, True],
        "eight guided": [True] * 8,
        "free, beside seven guided": [False] + [True] * 7,
    }
    print(f"{'tokens/s':28}{'all free':>10}{'as named':>10}{'ratio':>8}")
    with ThreadPoolExecutor(8) as pool:
        for name, group in cases.items():
            runs = [
                [list(pool.map(speed, [url] * len(kinds), kinds))[0] for kinds in ([False] * len(group), group)]
                for _ in range(rounds)
            ]
            free, guided = (statistics.median(column) for column in zip(*runs, strict=True))
            print(f"{name:28}{free:10.1f}{guided:10.1f}{statistics.median(b / a for a, b in runs):8.2f}")


if __name__ == "__main__":
    main()
