"""Runs a saved checkpoint in `transformers`, and writes its `expected.json` and the pixels that this names."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import checkpoint
import conversations
import pictures
import tiles
import torch
import transformers
from conversations import Json
from processors import ORDINARY_TOKENS
from tokenizers import Tokenizer
from torch import Tensor

PIXELS = Path(__file__).parent / "pixels"
MADE_WITH = {name: version(name) for name in ["transformers", "torch", "torchvision", "pillow"]}
GREEDY_TOKENS = 6
MIN_MARGIN = 0.3
MAX_BF16_ERROR = 0.1
MIN_ABLATION_ERROR = 0.05

# Each of these mistakes fills the tensors that match a pattern with one value.
FILLS = {
    "no_deepstack": (r"deepstack_merger_list\.\d+\.linear_fc2", 0.0),
    "no_position_table": (r"pos(ition)?_embed", 0.0),
    "flat_vision_attention": (r"vision_(model|tower).*q_proj.*(weight|bias)", 0.0),
    "no_upper_clipping": (r"put_max$", 1e9),
    "no_lower_clipping": (r"put_min$", -1e9),
    "no_standardizing_bias": (r"std_bias", 0.0),
    "no_per_layer_embeddings": (r"embed_tokens_per_layer", 0.0),
}


class NoClearReply(Exception):
    """These weights give no usable greedy reply to one of the conversations."""


def prepare(processor: Any, messages: list[Json], load: Callable[[str], Any] = pictures.load) -> Json:
    """Everything that the processor gives the model for these messages."""

    def with_pixels(part: Json) -> Json:
        return {"type": "image", "image": load(part["picture"])} if part["type"] == "image" else part

    chat = [message | {"content": [with_pixels(part) for part in message["content"]]} for message in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(chat, **options))


def has_two_masks(model: Any) -> bool:
    """Whether `transformers` disagrees with itself about this model's mask.

    It documents Gemma 4's mask for `gemma4_unified`, and `generate` uses that with a static cache. A plain forward pass
    instead lets all of an image's tokens see each other in every layer. The references follow the documented mask.
    """
    return bool(model.config.model_type == "gemma4_unified")


def logprobs(model: Any, inputs: Json, documented_mask: bool = True) -> Tensor:
    """The log-probability of each token but the first. In a bidirectional image, that sees later tokens too."""
    if hasattr(model.model, "rope_deltas"):
        # Qwen's models keep the offset of positions from the last prompt that had images.
        model.model.rope_deltas = None
    if inputs.get("pixel_values") is not None:
        inputs = inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)}
    if documented_mask and has_two_masks(model):
        embeddings = model.get_input_embeddings()(inputs["input_ids"])
        masks = model.create_masks_for_generate(
            model.config, embeddings, inputs["attention_mask"], None, None, inputs["mm_token_type_ids"]
        )
        inputs = inputs | {"attention_mask": masks}
    logits: Tensor = model(**inputs, use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


def rounded(values: Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def greedy(model: Any, inputs: Json) -> Json | None:
    """A reply of varied, ordinary tokens with no near tie, or None if this prompt does not give one."""
    options: Json = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    if has_two_masks(model):
        options |= {"cache_implementation": "static", "disable_compile": True}
    output = model.generate(**inputs, max_new_tokens=GREEDY_TOKENS, **options)
    best = torch.cat(output.logits).log_softmax(-1).topk(2)
    ids = best.indices[:, 0].tolist()
    margin = (best.values[:, 0] - best.values[:, 1]).min()
    if margin < MIN_MARGIN or max(ids) >= ORDINARY_TOKENS or len(set(ids)) < GREEDY_TOKENS // 2:
        return None
    # Decoding from the cache must agree with one pass over the prompt and the reply.
    fills = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}
    pad = torch.nn.functional.pad
    longer = {key: pad(inputs[key], (0, GREEDY_TOKENS), value=fill) for key, fill in fills.items() if key in inputs}
    again = logprobs(model, inputs | longer | {"input_ids": output.sequences})[-GREEDY_TOKENS:]
    assert (again - best.values[:, 0]).abs().max() < 1e-3
    return {"greedy_ids": ids, "greedy_logprobs": rounded(best.values[:, 0])}


def write_tiles(processor: Any, inputs: Json) -> Iterator[Json]:
    """A file is named after its content, so that cases and checkpoints share it."""
    runs = tiles.token_runs(processor, inputs)
    for tile, (first, count) in zip(tiles.normalized_tiles(processor, inputs), runs, strict=True):
        height, width, _ = tile.shape
        rgb = tiles.as_bytes(processor, tile)
        name = f"{width}x{height}_{hashlib.sha256(rgb).hexdigest()[:8]}.rgb"
        (PIXELS / name).write_bytes(rgb)
        yield {"first_token": first, "tokens": count, "width": width, "height": height, "rgb": f"pixels/{name}"}


def make_case(model: Any, processor: Any, conversation: Callable[[str], list[Json]]) -> Json:
    for question in conversations.QUESTIONS:
        messages = conversation(question)
        inputs = prepare(processor, messages)
        if reply := greedy(model, inputs):
            case = {"name": conversation.__name__, "messages": messages, "ids": inputs["input_ids"][0].tolist()}
            case["images"] = list(write_tiles(processor, inputs))
            return case | {"logprobs": [None, *rounded(logprobs(model, inputs))]} | reply
    raise NoClearReply(f"every question in {conversation.__name__} leads to a near tie")


def ablations(folder: Path, processor: Any, messages: list[Json]) -> Iterator[tuple[str, Tensor]]:
    """The logprobs with one thing wrong at a time."""
    model, inputs = checkpoint.load(folder), prepare(processor, messages)
    other = prepare(processor, messages, lambda name: pictures.load("square.png").resize(pictures.SIZES[name]))
    yield "another_picture", logprobs(model, other)
    if "image_grid_thw" in inputs:
        positions = torch.arange(inputs["input_ids"].shape[1]).expand(3, 1, -1)
        yield "plain_positions", logprobs(model, inputs | {"position_ids": positions})
    if model.config.model_type == "gemma3" or getattr(model.config.text_config, "use_bidirectional_attention", None):
        types = {key: torch.zeros_like(value) for key, value in inputs.items() if key.endswith("token_type_ids")}
        yield "causal_mask", logprobs(model, inputs | types)
    if has_two_masks(model):
        yield "mask_of_plain_forward", logprobs(model, inputs, documented_mask=False)
    for mistake, (pattern, value) in FILLS.items():
        if names := [name for name in model.state_dict() if re.search(pattern, name)]:
            spoiled = checkpoint.load(folder)
            for name in names:
                spoiled.state_dict()[name].fill_(value)
            yield mistake, logprobs(spoiled, inputs)


def write(folder: Path) -> None:
    model, processor = checkpoint.load(folder), transformers.AutoProcessor.from_pretrained(folder)
    cases = [make_case(model, processor, conversation) for conversation in conversations.CASES]
    # `transformers` can swap in a family's own rules for splitting text, so this checks that it followed the file.
    plain = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for case in cases:
        assert plain.encode(plain.decode(case["ids"], False), add_special_tokens=False).ids == case["ids"]

    right = [torch.tensor(case["logprobs"][1:]) for case in cases]
    in_bf16 = checkpoint.load(folder, torch.bfloat16)
    rough = [logprobs(in_bf16, prepare(processor, case["messages"])) for case in cases]
    errors = (torch.cat(rough) - torch.cat(right)).abs()
    bf16_error = {"mean": round(errors.mean().item(), 3), "max": round(errors.max().item(), 3)}
    longest = conversations.CASES.index(conversations.two_images)
    wrong = {
        name: round((scores - right[longest]).abs().mean().item(), 3)
        for name, scores in ablations(folder, processor, cases[longest]["messages"])
    }
    print(folder.name, [len(case["ids"]) for case in cases], "bf16", bf16_error, wrong, flush=True)
    assert bf16_error["mean"] < MAX_BF16_ERROR and min(wrong.values()) > MIN_ABLATION_ERROR
    expected: Json = {"made_with": MADE_WITH, "normalization": tiles.normalization(processor)}
    expected |= {"bf16_error": bf16_error, "ablation_mean_error": wrong, "cases": cases}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
