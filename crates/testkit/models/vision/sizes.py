"""Writes `sizes.json`: the tiles and tokens that each family's processor makes with its published settings."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import processors
import tiles
import torch
import transformers
from conversations import Json, image, message
from expected import MADE_WITH, prepare
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COPIES = "Copies of the published processor config in public repositories, not the hub's own file."

# Each size is a width and a height.
TINY = [(1, 1), (2, 3), (15, 17), (31, 33), (100, 100)]
THIN = [(200, 1), (201, 1), (1, 500), (3000, 16), (17, 3000), (10000, 30), (5000, 1)]
COMMON = [(640, 480), (1280, 720), (1366, 768), (1920, 1080), (2560, 1440), (3840, 2160), (1170, 2532), (1280, 9000)]
HUGE = [(4032, 3024), (4096, 4096), (4113, 4112), (8000, 6000)]
MULTIPLES = [(256, 256), (512, 512), (896, 896), (960, 672), (2048, 1024), (2048, 512)]
TIES = [(272, 304), (336, 400), (1040, 528), (2048, 513), (2049, 1025), (2047, 1536), (513, 512)]


def published() -> dict[str, tuple[str, Any]]:
    """Each family's processor, and where its settings came from."""
    smolvlm = processors.smolvlm(64, size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    qwen = processors.qwen(patch_size=16, size={"shortest_edge": 65536, "longest_edge": 16777216})
    defaults = "The defaults of the class, which agree with copies of the published config in public repositories."
    return {
        "idefics3": (f"The files of {SMOLVLM}.", transformers.AutoProcessor.from_pretrained(SMOLVLM)),
        "smolvlm": (COPIES, smolvlm),
        "qwen3_vl": (f"{COPIES} Qwen3.5 has the same processor class.", qwen),
        "gemma3": (COPIES, processors.gemma3(256, side=896)),
        "gemma4": (defaults, processors.gemma4("Gemma4", max_soft_tokens=280, patch_size=16)),
        "gemma4_unified": (defaults, processors.gemma4("Gemma4Unified", max_soft_tokens=280, patch_size=16)),
    }


def saved_config(processor: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return json.loads((Path(folder) / "processor_config.json").read_text())


def measure(processor: Any, width: int, height: int) -> Json:
    size = {"width": width, "height": height}
    try:
        inputs = prepare(processor, [message("user", image("blank"))], lambda _: Image.new("RGB", (width, height)))
    except (ValueError, RuntimeError) as error:
        return size | {"error": str(error)}
    # All the tiles of one picture have the same size and the same number of tokens.
    ((tile_height, tile_width, _),) = {tile.shape for tile in tiles.normalized_tiles(processor, inputs)}
    runs = tiles.token_runs(processor, inputs)
    result = size | {"tiles": len(runs), "tile_width": tile_width, "tile_height": tile_height}
    if grid := re.findall(r"<row_(\d+)_col_(\d+)>", processor.tokenizer.decode(inputs["input_ids"][0])):
        result |= {"rows": int(grid[-1][0]), "columns": int(grid[-1][1])}
    return result | {"tokens": sum(count for _, count in runs)}


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    families = {
        name: {
            "source": source,
            "processor_config": saved_config(processor),
            "sizes": [measure(processor, *size) for size in TINY + THIN + COMMON + HUGE + MULTIPLES + TIES],
        }
        for name, (source, processor) in published().items()
    }
    text = json.dumps({"made_with": MADE_WITH, "families": families}, separators=(",", ":"))
    (Path(__file__).parent / "sizes.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
