"""Writes `pan_and_scan.json`: the prompts and the crops that Gemma 3's processor makes with pan and scan."""

import json
from pathlib import Path

import expected
import pictures
import processors
from conversations import Json, image, message, text

# Small tiles keep the files of pixels small. The tokens of a tile are those of the `gemma3` checkpoint.
SIDE = 28
KWARGS = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 20,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def make_case(picture: str) -> Json:
    processor = processors.gemma3(25, side=SIDE)
    messages = [message("user", image(picture), text("Where is the box?"))]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    inputs = dict(processor(text=[prompt], images=[[pictures.load(picture)]], **options, **KWARGS))
    images = list(expected.write_tiles(processor, inputs))
    return {"name": picture, "messages": messages, "ids": inputs["input_ids"][0].tolist(), "images": images}


def write() -> None:
    cases = [make_case(picture) for picture in pictures.SIZES]
    contents = {"made_with": expected.MADE_WITH, "side": SIDE, "kwargs": KWARGS, "cases": cases}
    (Path(__file__).parent / "pan_and_scan.json").write_text(json.dumps(contents, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    write()
