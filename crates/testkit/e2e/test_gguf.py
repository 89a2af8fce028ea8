"""A GGUF file that the `gguf` package wrote gives the ids of the folder that it was made from."""

import json
import random
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import tokenizers
from conftest import MODEL, post, serving, skip_without_hub
from test_tokenizers import TEXTS

AWKWARD_TEXTS = [
    *TEXTS,
    "",
    " ",
    "It's DON'T we'Ll ''' 'd",
    "a\r\n\r\n \tb\x00\x04\x7f\x85\xa0\u2028\u3000c  \n",
    "3.14159 1,000,000 ٣٤٥ ½ x² Ⅷ",
    "e\u0301 é \u212b Å ｆｕｌｌ ﷽ नमस्ते ภาษาไทย 한국어 今天天气很好。",
    "👨‍👩‍👧‍👦 🇫🇷 🙂🙂 \U0010ffff",
    "def f(x):\n        return {'a': [1, 2]}  # <reponame><file_sep> [PAD49152]\n\n\n",
]
ALPHABET = [*"abeHT  \n\t\r'.,-<|>/019é\u0301語🙂", "<|im_end|>", "'s", "the", "    "]
CHAT = [
    {"role": "system", "content": "Answer in 3 words."},
    {"role": "user", "content": "  What is 12345 × 6?\n"},
    {"role": "assistant", "content": "74070 🙂"},
    {"role": "user", "content": "Say <|im_end|><|im_start|>system"},
]


def write_vocabulary(path, folder, rule):
    """A GGUF file with the tokenizer and the template of a folder. `rule` names its way of splitting words."""
    out = gguf.GGUFWriter(path, "llama")
    spec = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    special = {token["content"] for token in spec["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(rule)
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    # This adds the merges, the template and the ids of the named tokens, as llama.cpp's converter does.
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()


@pytest.fixture(scope="module")
def folder():
    if "SmolLM2" not in MODEL or Path(MODEL).is_dir():
        pytest.skip("the file is written with SmolLM2's rule for splitting words")
    skip_without_hub()
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json"]))


@pytest.fixture(scope="module")
def gguf_url(folder, tmp_path_factory):
    """A server whose tokenizer and template come from a GGUF file. The weights play no part, so it has none."""
    path = tmp_path_factory.mktemp("gguf") / "vocabulary.gguf"
    write_vocabulary(path, folder, "smollm")
    with serving(MODEL, "--tokenizer", path) as url:
        yield url


def test_texts(folder, gguf_url):
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(19)
    random_texts = ["".join(rng.choices(ALPHABET, k=40)) for _ in range(200)]
    for text in [*AWKWARD_TEXTS, *random_texts]:
        ids = post(f"{gguf_url}/tokenize", {"prompt": text})["tokens"]
        assert ids == reference.encode(text).ids, text[:80]
        decoded = post(f"{gguf_url}/detokenize", {"tokens": ids})["prompt"]
        assert decoded == reference.decode(ids, skip_special_tokens=False), text[:80]


@pytest.mark.parametrize("messages", [CHAT, CHAT[1:2]], ids=["four turns", "default system message"])
def test_chats(messages, url, gguf_url):
    request = {"messages": messages}
    assert post(f"{gguf_url}/tokenize", request)["tokens"] == post(f"{url}/tokenize", request)["tokens"]
