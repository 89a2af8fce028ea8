# mypy: disable-error-code="import-not-found, no-untyped-call"
"""The time to the first token about a picture, against `transformers`. Usage: images.py BINARY [MODEL [FLAG...]]

It needs `torch`, `torchvision`, `transformers` and `pillow`. Every round has a new picture, and both sides start from
its PNG file. It also times the same picture with another question, and a stream's gaps while the picture is read.
"""

import base64
import io
import json
import random
import statistics
import sys
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw
from server import post, serving

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUNDS, SIZE = 3, (1920, 1080)
QUESTION = "What is in the picture?"


def new_picture() -> bytes:
    """Random discs, so that no tile has been seen before."""
    picture = Image.new("RGB", SIZE, "white")
    for _ in range(200):
        centre = (random.randrange(SIZE[0]), random.randrange(SIZE[1]))
        ImageDraw.Draw(picture).circle(centre, random.randrange(20, 120), fill=f"#{random.randrange(1 << 24):06x}")
    file = io.BytesIO()
    picture.save(file, "png")
    return file.getvalue()


def ask_hilt(url: str, picture: bytes, preamble: str = "") -> tuple[float, Any]:
    """The seconds to the first token, and the reply. A preamble goes before the picture, so no cached prefix has it."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(picture).decode()}"}}
    parts = [image, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": [{"type": "text", "text": preamble}, *parts] if preamble else parts}]
    body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    start = time.perf_counter()
    reply = post(f"{url}/v1/chat/completions", body)
    return time.perf_counter() - start, reply


def ask_transformers(model: Any, processor: Any, picture: bytes) -> tuple[float, int, Any]:
    """The seconds to the first token, the prompt's length, and the first token's logprobs."""
    start = time.perf_counter()
    parts = [{"type": "image", "image": Image.open(io.BytesIO(picture))}, {"type": "text", "text": QUESTION}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(model.dtype)
    with torch.inference_mode():
        logprobs = model(**inputs, logits_to_keep=1).logits[0, -1].float().log_softmax(-1)
    return time.perf_counter() - start, inputs["input_ids"].shape[1], logprobs


def gaps_beside_a_picture(url: str) -> list[float]:
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "detokenize": False, "stream": True}
    picture = new_picture()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as stream:
        stream.readline()
        times = [time.perf_counter()]
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(ask_hilt, url, picture)
            for line in stream:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                if reading.done():
                    break
    print(f"beside a stream, the first token takes {reading.result()[0]:.2f} s")
    return [later - earlier for earlier, later in pairwise(times)]


def main(binary: str, name: str = DEFAULT_MODEL, *flags: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(name)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    peers = {"bf16": load(name, dtype=torch.bfloat16), "f32": load(name, dtype=torch.float32)}
    seconds: dict[str, list[float]] = defaultdict(list)
    errors: list[float] = []
    with serving(binary, name, "", *flags) as url:
        for _ in range(ROUNDS):
            picture = new_picture()
            elapsed, reply = ask_hilt(url, picture)
            seconds["Hilt"].append(elapsed)
            seconds["Hilt, the picture again"].append(ask_hilt(url, picture, "Look again.")[0])
            for dtype, model in peers.items():
                elapsed, prompt_tokens, logprobs = ask_transformers(model, processor, picture)
                seconds[f"transformers, {dtype}"].append(elapsed)
            if reply["usage"]["prompt_tokens"] != prompt_tokens:
                sys.exit(
                    f"the prompt has {reply['usage']['prompt_tokens']} tokens, and that of transformers {prompt_tokens}"
                )
            likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            errors += [
                abs(top["logprob"] - wanted)
                for top, wanted in zip(likeliest, logprobs.topk(5).values.tolist(), strict=True)
            ]
        gaps = gaps_beside_a_picture(url)
    print(f"the stream's gaps: median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f}")
    print(
        f"{prompt_tokens} prompt tokens. The five likeliest first tokens are within {max(errors):.3f} of those in f32"
    )
    for who, times in seconds.items():
        print(f"{who:24} {statistics.median(times):6.2f} s, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
