"""A folder's tokenizer files give the ids that they give in `transformers`."""

import json
import shutil

import pytest
import tokenizers
import transformers
from conftest import DEV_BINARY, TINY, post, serving

TEXTS = [
    "Hello world",
    " Hello,  it's 12345  6 e\u0301 ﬁ 語 नमस्ते\n\n\tdone ",
    "<s>[INST] Hi [/INST] Yes</s><s> [INST] </s> <unk>",
    "<|im_start|>user\nHi <|a|> b  <b>  c<|c|><|d|><|im_end|>\n<|endoftext|> word words",
    "\n" + " " * 40_001 + "\nthe" + "e" * 40_002 + "1" * 20_000,
]
FLAGS = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False, "special": False}
NEW_TOKENS = {
    "1000": {**FLAGS, "content": "<|a|>", "special": True, "rstrip": True},
    "1001": {**FLAGS, "content": "<b>", "lstrip": True, "normalized": True},
    # It is given the next id, whatever the file says.
    "1009": {**FLAGS, "content": "word", "single_word": True},
}


def listed(folder):
    """`added_tokens_decoder` as `save_pretrained` writes it."""
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    return {str(token.pop("id")): token for token in tokens}


def write_llama2_tokenizer(folder, normalized):
    """A small SentencePiece vocabulary, in a file laid out as Llama 2's."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    spaces = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = tokenizers.normalizers.Sequence(spaces)
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator(["Hello world, it's Hi Yes INST [ ] the      eeee 1111"], trainer)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = [{**token, "normalized": normalized} for token in file["added_tokens"][:3]]
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))


def check(folder, files):
    for name, keys in {"config.json": {"vocab_size": 1024}, **files}.items():
        before = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps({**before, **keys}))
    compare(folder, folder)


def compare(folder, *args):
    """Compares `hilt serve ARGS` with the tokenizer that `transformers` finds in `folder`."""
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    with serving(*args, "--backend", "fake", program=DEV_BINARY) as url:
        for text in TEXTS:
            ids = post(f"{url}/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
            assert ids == reference.encode(text, add_special_tokens=False), text[:80]
        assert post(f"{url}/tokenize", {"prompt": TEXTS[0]})["tokens"] == reference.encode(TEXTS[0])


@pytest.mark.parametrize("model", ["llama3", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "name", [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizerFast"]
)
def test_the_class_of_a_byte_level_tokenizer(model, name, tmp_path):
    folder = shutil.copytree(TINY / model, tmp_path / "model")
    check(folder, {"tokenizer_config.json": {"tokenizer_class": name}})


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": True},
        {"legacy": False, "add_prefix_space": False},
        {"legacy": None, "add_bos_token": False, "add_eos_token": True},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("model", "normalized"), [("llama3", False), ("llama3", True), ("mistral", False)])
def test_a_sentencepiece_tokenizer(model, normalized, config, tmp_path):
    folder = shutil.copytree(TINY / model, tmp_path / "model")
    write_llama2_tokenizer(folder, normalized)
    check(folder, {"tokenizer_config.json": config})


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("layout", ["decoder", "flags", "named", "older files", "older files unread"])
def test_tokens_that_other_files_add(name, layout, tmp_path):
    folder = shutil.copytree(TINY / "llama3", tmp_path / "model")
    known = listed(folder)
    config = {
        "decoder": {"added_tokens_decoder": {**known, **NEW_TOKENS}, "additional_special_tokens": ["<|d|>"]},
        "flags": {"added_tokens_decoder": {**known, "999": {**known["999"], "rstrip": True}}},
        "named": {"extra_special_tokens": {"c_token": "<|c|>"}, "mask_token": "<|d|>", "bos_token": "<|a|>"},
        "older files": {},
        "older files unread": {"added_tokens_decoder": known},
    }[layout]
    older = {
        "added_tokens.json": {"<b>": 1001, "<|a|>": 1000},
        "special_tokens_map.json": {"bos_token": {"content": "<|c|>", "lstrip": True}},
    }
    files = {"tokenizer_config.json": {"tokenizer_class": name, **config}}
    check(folder, {**files, **older} if layout.startswith("older") else files)


@pytest.mark.parametrize(
    "model_type",
    "gemma3 gemma3_text gemma4 gemma4_text glm4_moe minimax_m2 ministral3 mistral3 mixtral phi3".split(),
)
@pytest.mark.parametrize("name", [None, "GemmaTokenizer", "GPT2Tokenizer", "LlamaTokenizer"])
def test_the_class_that_a_family_gets(model_type, name, tmp_path):
    folder = shutil.copytree(TINY / "llama3", tmp_path / "model")
    if name != "GPT2Tokenizer":
        write_llama2_tokenizer(folder, normalized=False)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "tokenizer_class": name}))
    # Only the tokenizer comes from this folder, so the test does not depend on which architectures load.
    compare(folder, TINY / "llama3", "--tokenizer", folder)


@pytest.mark.parametrize(
    "model_type",
    "deepseek_v3 glm4_moe_lite granitemoehybrid lfm2 lfm2_moe nemotron_h".split()
    + "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next".split(),
)
@pytest.mark.parametrize("name", [None, "GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "TokenizersBackend"])
def test_the_class_that_a_family_with_a_byte_level_tokenizer_gets(model_type, name, tmp_path):
    """The tokenizer's file keeps the text whole, and its merges cross the places where each class would cut it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS[:2], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    compare(tmp_path, TINY / "llama3", "--tokenizer", tmp_path)
