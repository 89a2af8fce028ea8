"""Puts a processor's `pixel_values` back together as the tiles that the encoder sees."""

from typing import Any

import torch
from conversations import Json
from torch import Tensor


def normalization(processor: Any) -> Json:
    """The processor turns a byte into `byte * scale + offset`, with one of each for each channel."""
    images = processor.image_processor
    means, spreads = (images.image_mean, images.image_std) if images.do_normalize else ([0.0] * 3, [1.0] * 3)
    return {
        "scale": [images.rescale_factor / spread for spread in spreads],
        "offset": [0.0 - mean / spread for mean, spread in zip(means, spreads, strict=True)],
    }


def qwen_tiles(images: Any, inputs: Json) -> list[Tensor]:
    """Patches come in blocks that will be merged, and each holds its channels one after another, twice over in time."""
    patch, merge = images.patch_size, images.merge_size
    grids = inputs["image_grid_thw"]
    tiles = []
    for values, (_, rows, columns) in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True):
        blocks = values.reshape(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)[..., 0, :, :]
        tiles.append(blocks.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3))
    return tiles


def gemma4_tiles(inputs: Json) -> list[Tensor]:
    """Patches come row by row with their channels last, and are followed by padding at position -1."""
    tiles = []
    for values, positions in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        columns, rows = (positions.amax(0) + 1).tolist()
        patch = round((values.shape[1] // 3) ** 0.5)
        patches = values[: rows * columns].reshape(rows, columns, patch, patch, 3)
        tiles.append(patches.transpose(1, 2).reshape(rows * patch, columns * patch, 3))
    return tiles


def normalized_tiles(processor: Any, inputs: Json) -> list[Tensor]:
    """Each tile as `[height, width, 3]`, in the order of the prompt."""
    if inputs.get("pixel_values") is None:
        return []
    if "image_grid_thw" in inputs:
        return qwen_tiles(processor.image_processor, inputs)
    if "image_position_ids" in inputs:
        return gemma4_tiles(inputs)
    assert "pixel_attention_mask" not in inputs or inputs["pixel_attention_mask"].all()
    return list(inputs["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1))


def as_bytes(processor: Any, tile: Tensor) -> bytes:
    settings = normalization(processor)
    values = (tile - torch.tensor(settings["offset"])) / torch.tensor(settings["scale"])
    whole = values.round().clamp(0, 255)
    assert (values - whole).abs().max() < 1e-3
    return bytes(whole.to(torch.uint8).flatten().tolist())


def token_runs(processor: Any, inputs: Json) -> list[tuple[int, int]]:
    """The first position and the length of each run of image tokens. There is one run for each tile."""
    # Gemma 3's processor gives this name to the token before an image, so the tokenizer is asked first.
    token = getattr(processor.tokenizer, "image_token", None) or processor.image_token
    is_image = inputs["input_ids"][0] == processor.tokenizer.convert_tokens_to_ids(token)
    edges = torch.nn.functional.pad(is_image.int(), (1, 1)).diff().nonzero().reshape(-1, 2)
    return [(start, end - start) for start, end in edges.tolist()]
