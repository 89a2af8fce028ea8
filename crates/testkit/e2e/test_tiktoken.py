"""A folder with Kimi's `tiktoken.model` gives the ids that `tiktoken` gives.

The vocabulary is Qwen2's, from llama.cpp's GGUF file. Like Kimi's it was made for `tiktoken`, and has much Chinese.
"""

import base64
import json
import random

import gguf
import tiktoken
from conftest import DEV_BINARY, ROOT, post, serving
from packages import llama_cpp_models
from test_family_vocabularies import encode, model_folder
from test_gguf import ALPHABET, AWKWARD_TEXTS
from transformers.convert_slow_tokenizer import bytes_to_unicode

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = [
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?" + f"{UPPER}*{LOWER}+{CONTRACTION}",
    r"[^\r\n\p{L}\p{N}]?" + f"{UPPER}+{LOWER}*{CONTRACTION}",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def read_ranks():
    fields = gguf.GGUFReader(llama_cpp_models() / "ggml-vocab-qwen2.gguf").fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ["tokens", "token_type"])
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    normal = [token for token, type in zip(tokens, types, strict=True) if type == gguf.TokenType.NORMAL]
    return {bytes(byte_of[character] for character in token): rank for rank, token in enumerate(normal)}


def test_a_tiktoken_file_gives_the_ids_of_tiktoken(tmp_path):
    ranks = read_ranks()
    added = {"[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 2, "[PAD]": len(ranks) + 255}
    folder = model_folder(tmp_path, len(ranks) + 256)
    (folder / "tokenizer.json").unlink()
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    listed = {id: {"content": text, "special": True} for text, id in added.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reference = tiktoken.Encoding("kimi", pat_str="|".join(KIMI_WORDS), mergeable_ranks=ranks, special_tokens=added)

    rng = random.Random(22)
    pieces = [*ALPHABET, *added, "中文", "的", "ああ", "aaa", "==", "camelCase"]
    jumbles = ["".join(rng.choices(pieces, k=200)) for _ in range(100)]
    prose = (ROOT / "docs/tools.md").read_text()
    with serving(folder, "--backend", "fake", program=DEV_BINARY) as url:
        for text in [*AWKWARD_TEXTS, *jumbles, prose]:
            assert encode(url, text) == reference.encode(text, allowed_special="all"), text[:80]
        assert post(f"{url}/detokenize", {"tokens": encode(url, prose)})["prompt"] == prose
