"""The real vocabularies in llama.cpp's GGUF files, and Mistral's Tekken, from its package."""

import json
import shutil
import unicodedata
from pathlib import Path

import gguf
import mistral_common
import pytest
import transformers
from conftest import DEV_BINARY, TINY, post, serving
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from packages import llama_cpp_models, trl_template
from test_family_templates import check_calls, check_ids, rendered_reply
from test_gguf import AWKWARD_TEXTS, write_vocabulary
from transformers.integrations.mistral import convert_tekken_tokenizer


def model_folder(tmp_path, vocab_size):
    """A model for the fake backend, which reads no weights."""
    folder = shutil.copytree(TINY / "llama3", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": vocab_size, "eos_token_id": 1}))
    (folder / "generation_config.json").unlink()
    return folder


def encode(url, text):
    return post(f"{url}/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


@pytest.mark.parametrize("name", ["gemma-4", "phi-3", "qwen35"])
def test_a_file_gives_the_ids_that_were_recorded_from_the_models_folder(name, tmp_path):
    file = llama_cpp_models() / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    recorded = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    with serving(model_folder(tmp_path, 262_144), "--backend", "fake", "--tokenizer", file, program=DEV_BINARY) as url:
        for text, ids in zip(texts, recorded, strict=True):
            # These were recorded without the normalization to NFC that Qwen3.5's class in `transformers` applies.
            if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
                continue
            assert encode(url, text) == [int(id) for id in ids.split()], text
        if name == "phi-3":
            # These tokens take the line break after them, and the text that follows gets a space.
            assert encode(url, "<|user|>\nHello<|end|>\n<|assistant|>\n") == [32010, 15043, 32007, 32001]


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    """The file, and the folder and the tokenizer that `transformers` makes of its vocabulary."""
    file = llama_cpp_models() / "ggml-vocab-gemma-4.gguf"
    fields = gguf.GGUFReader(file).fields
    tokens, types, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ["tokens", "token_type", "merges"])
    added_types = [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]
    tokenizer = transformers.GemmaTokenizer(
        vocab={token: id for id, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
        extra_special_tokens=[token for token, type in zip(tokens, types, strict=True) if type in added_types],
    )
    tokenizer.chat_template = trl_template("gemma4_v10")
    folder = model_folder(tmp_path_factory.mktemp("gemma4"), len(tokens))
    tokenizer.save_pretrained(folder)
    return file, folder, tokenizer


@pytest.mark.parametrize("source", ["folder", "file"])
def test_gemma_4_has_the_ids_of_transformers_and_its_calls_parse_back(source, gemma4):
    file, folder, tokenizer = gemma4
    options = ["--tokenizer", file, "--chat-template", folder / "chat_template.jinja"] if source == "file" else []
    with serving(folder, "--max-seq-len", "8192", *options, replies=[rendered_reply(tokenizer)]) as url:
        for text in AWKWARD_TEXTS:
            assert encode(url, text) == tokenizer.encode(text, add_special_tokens=False), text[:80]
        check_ids(url, tokenizer, has_tools=True)
        check_calls(url, writes_reasoning=True)
        typed = post(f"{url}/tokenize", {"messages": [{"role": "user", "content": '<|tool_call><|"|>'}]})["tokens"]
        assert not set(typed) & set(tokenizer.convert_tokens_to_ids(["<|tool_call>", '<|"|>']))


@pytest.mark.parametrize("source", ["folder", "file"])
def test_tekken_has_the_ids_of_mistral_common_and_its_calls_parse_back(source, tmp_path):
    original = Path(mistral_common.__file__).parent / "data/tekken_240911.json"
    tokenizer = convert_tekken_tokenizer(str(original))
    tokenizer.chat_template = trl_template("mistral_nemo")
    folder = model_folder(tmp_path, len(tokenizer))
    tokenizer.save_pretrained(folder)
    file = tmp_path / "vocabulary.gguf"
    write_vocabulary(file, folder, "tekken")

    reference = Tekkenizer.from_file(original)
    options = ["--tokenizer", file] if source == "file" else []
    with serving(folder, "--max-seq-len", "8192", *options, replies=[rendered_reply(tokenizer)]) as url:
        # It reads no control token in a text, where a raw prompt has them.
        for text in [text for text in AWKWARD_TEXTS if "<s>" not in text]:
            assert encode(url, text) == reference.encode(text, bos=False, eos=False), text[:80]
        check_ids(url, tokenizer, has_tools=True)
        check_calls(url, writes_reasoning=False)
