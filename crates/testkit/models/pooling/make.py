"""Writes the tiny embedders and rerankers in this folder, and what sentence-transformers computes with each."""

import json
import math
import shutil
import string
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

Json = dict[str, Any]

HERE = Path(__file__).parent
HIDDEN = 64
VOCAB = 304
LONG_CASE_TOKENS = 40

PASSAGE = (
    "The river leaves the mountains in the north and runs for three hundred miles through forests, farms and small "
    "towns before it reaches the sea. In the spring the water is high and the boats stay in the harbour; in the "
    "summer children swim near the old stone bridge. The people who live there say that the river has changed its "
    "course twice, and that there is still a village under the lake. No one has seen it, but on a clear day the "
    "fishermen point at the water and tell the story again."
)
QUESTION = (
    "Which of the towns on the river has the oldest bridge, who built it, and how long does it take to get there by "
    "boat from the harbour when the water is high in the spring and the wind is from the north?"
)
SPACED = "  \tthe old  bridge \n"
MIXED_CASE = "The RIVER and the Sea: Café, ÉTÉ, ΟΔΟΣ"
SCRIPTS = "河の水 река نهر 강 🙂👍🏽"
RARE_LETTERS = "éοδσς河の水рекаنهر🙂"

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def content_of(role: str, filters: str = "") -> str:
    return f'{{{{ messages | selectattr("role", "eq", "{role}") | map(attribute="content") | first{filters} }}}}'


# This renders Qwen3-Reranker's prompt. Jinja drops the last of the three newlines.
RERANKER_TEMPLATE = (
    f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n"
    f"<Instruct>: {content_of('system', f' | default({INSTRUCTION!r})')}\n"
    f"<Query>: {content_of('query')}\n<Document>: {content_of('document')}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)
CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"

SHAPE: Json = {"hidden_size": HIDDEN, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
BERT: Json = SHAPE | {"max_position_embeddings": 64}
XLM_ROBERTA: Json = SHAPE | {"max_position_embeddings": 66, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
MODERNBERT: Json = SHAPE | {"max_position_embeddings": 128, "local_attention": 16, "classifier_pooling": "mean"}
# The thetas are not the defaults, and are far enough apart to matter within a window.
MODERNBERT_OLD_KEYS: Json = {"global_attn_every_n_layers": 3, "global_rope_theta": 40000.0, "local_rope_theta": 100.0}
QWEN3: Json = SHAPE | {"head_dim": 32, "num_key_value_heads": 1, "rope_theta": 1e6, "tie_word_embeddings": True}


def common_pieces(words: list[str], continuation: str, start: str) -> list[str]:
    """Pieces of two to six letters, the most common first, with the mark of their place in a word."""
    counts = Counter(
        (continuation if begin else start) + word[begin:end]
        for word in words
        for begin in range(len(word))
        for end in range(begin + 2, min(begin + 6, len(word)) + 1)
    )
    return [piece for piece, _ in counts.most_common()]


def wordpiece(is_cased: bool, max_length: int) -> Any:
    # The library's trainers for WordPiece and Unigram give a different vocabulary each time.
    letters = string.ascii_lowercase + RARE_LETTERS + ("ACEINRSTVWÉ" if is_cased else "")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,:;?", *letters, *(f"##{each}" for each in letters)]
    pieces += common_pieces(f"{PASSAGE} {QUESTION}".lower().split(), "##", "")
    vocab = {piece: index for index, piece in enumerate(pieces[:VOCAB])}
    return transformers.BertTokenizer(vocab, do_lower_case=not is_cased, model_max_length=max_length)


def unigram() -> Any:
    pieces = ["▁", *".,:;?", *string.ascii_letters, *RARE_LETTERS]
    pieces += common_pieces(f"{PASSAGE} {QUESTION}".split(), "", "▁")
    scored = [(piece, round(-3 - math.log(2 + rank), 4)) for rank, piece in enumerate(pieces[: VOCAB - 5])]
    vocab = [("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored, ("<mask>", 0.0)]
    return transformers.XLMRobertaTokenizer(vocab, model_max_length=64)


def byte_level_bpe(texts: list[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def modernbert_tokenizer() -> Any:
    special = {f"{name.lower()}_token": f"[{name}]" for name in ["UNK", "CLS", "SEP", "PAD", "MASK"]}
    tokenizer = byte_level_bpe([PASSAGE, QUESTION], VOCAB - len(special))
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B [SEP]",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ["[CLS]", "[SEP]"]],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=96, model_input_names=["input_ids", "attention_mask"], **special
    )


def qwen_tokenizer(size: int, max_length: int) -> Any:
    texts = [PASSAGE, QUESTION, JUDGE, INSTRUCTION, *["yes", "no", "\n\n"] * 20]
    bpe = json.loads(byte_level_bpe(texts, size - 5).to_str())["model"]
    merges = [tuple(merge) for merge in bpe["merges"]]
    tokenizer = transformers.Qwen2Tokenizer(bpe["vocab"], merges, unk_token=None, model_max_length=max_length)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def randomized(module: Any) -> Any:
    """Gives every parameter a value that matters, in bf16. Attention is far from uniform, and not saturated."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data = 0.2 * torch.randn_like(parameter)
        elif parameter.ndim == 1:
            parameter.data = 0.6 + 0.8 * torch.rand_like(parameter)
        elif "embed" in name:
            parameter.data = 0.3 * torch.randn_like(parameter)
        else:
            gain = 1.4 if any(part in name for part in [".query.", ".key.", ".Wqkv."]) else 1.0
            parameter.data = gain * torch.randn_like(parameter) / math.sqrt(parameter.shape[1])
    return module.bfloat16()


def save_transformer(folder: Path, architecture: str, config: Json, tokenizer: Any) -> None:
    model_class = getattr(transformers, architecture)
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    randomized(model_class(model_class.config_class(**ids | config))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_embedder(folder: Path, make_transformer: Callable[[Path], None], *modules: Any, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as plain:
        make_transformer(Path(plain))
        model = SentenceTransformer(modules=[Transformer(plain), *modules], device="cpu", **settings)
        model.save_pretrained(str(folder), create_model_card=False)


def save_cross_encoder(folder: Path, make_transformer: Callable[[Path], None], **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as plain:
        make_transformer(Path(plain))
        CrossEncoder(plain, device="cpu", **settings).save_pretrained(str(folder), create_model_card=False)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def edit_json(path: Path, changes: Json, without: tuple[str, ...] = ()) -> None:
    write_json(
        path, {key: value for key, value in json.loads(path.read_text()).items() if key not in without} | changes
    )


def write_old_modules(folder: Path, pooling_key: str) -> None:
    """A transformer, one pooling and `Normalize`, which has no folder, as earlier releases saved them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    keys = ["cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", pooling_key]
    modes = {f"pooling_mode_{key}": key == pooling_key for key in keys}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": HIDDEN, **modes})


def bert_mean(folder: Path) -> None:
    save_transformer(folder, "BertModel", BERT, wordpiece(is_cased=False, max_length=64))
    write_old_modules(folder, "mean_tokens")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 48, "do_lower_case": False})
    write_json(folder / "config_sentence_transformers.json", {"__version__": {"sentence_transformers": "2.0.0"}})
    # The library ignores both.
    truncation = {"max_length": 32, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 32}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    edit_json(folder / "tokenizer.json", {"truncation": truncation, "padding": padding})


def bert_dense(folder: Path) -> None:
    # This is not the order of the old boolean keys.
    modes = ["mean", "lasttoken", "cls", "weightedmean", "max", "mean_sqrt_len_tokens"]
    assert sorted(modes) == sorted(Pooling.POOLING_MODES)
    first = randomized(Dense(len(modes) * HIDDEN, 32, activation_function=torch.nn.Tanh()))
    # The last mode's values are several times the others', and would saturate the tanh.
    first.linear.weight.data[:, -HIDDEN:] /= 8
    second = randomized(Dense(32, 24, bias=False, activation_function=torch.nn.Identity()))
    tokenizer = wordpiece(is_cased=False, max_length=56)
    save_embedder(
        folder,
        lambda plain: save_transformer(plain, "BertModel", BERT, tokenizer),
        Pooling(HIDDEN, modes),
        first,
        second,
    )


def bert_prompts(folder: Path) -> None:
    save_embedder(
        folder,
        lambda plain: save_transformer(plain, "BertModel", BERT, wordpiece(is_cased=True, max_length=64)),
        Pooling(HIDDEN, "mean", include_prompt=False),
        prompts={"query": "Search for: ", "document": "Text: "},
        default_prompt_name="document",
    )
    # The library reads this key, but no longer writes it.
    edit_json(folder / "sentence_bert_config.json", {"do_lower_case": True})


def xlm_roberta(folder: Path) -> None:
    save_embedder(
        folder,
        lambda plain: save_transformer(plain, "XLMRobertaModel", XLM_ROBERTA, unigram()),
        Pooling(HIDDEN, "cls"),
        Normalize(),
    )


def save_modernbert(folder: Path, architecture: str, config: Json) -> None:
    tokenizer = modernbert_tokenizer()
    ids = dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_token_id)
    ids |= dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_token_id)
    save_transformer(folder, architecture, MODERNBERT | MODERNBERT_OLD_KEYS | ids | config, tokenizer)


def modernbert(folder: Path) -> None:
    save_embedder(
        folder,
        lambda plain: save_modernbert(plain, "ModernBertModel", {"num_hidden_layers": 4}),
        Pooling(HIDDEN, "mean"),
    )


def qwen3_embedding(folder: Path) -> None:
    # The tensors have no `model.` before their names, although the config names a causal model.
    tokenizer = qwen_tokenizer(VOCAB, max_length=131072)
    end = tokenizer.pad_token
    config = QWEN3 | {"num_attention_heads": 4, "max_position_embeddings": 128, "pad_token_id": None}
    config |= dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.pad_token_id)
    save_transformer(folder, "Qwen3Model", config, tokenizer)
    old_keys = {"architectures": ["Qwen3ForCausalLM"], "rope_theta": QWEN3["rope_theta"], "rope_scaling": None}
    edit_json(folder / "config.json", old_keys, without=("rope_parameters", "layer_types", "pad_token_id"))

    # What ends the input is not `eos_token`, and the chat template goes unused.
    backend = tokenizer.backend_tokenizer
    add_end = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, tokenizer.pad_token_id)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), add_end])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", {"chat_template": CHAT_TEMPLATE})

    write_old_modules(folder, "lasttoken")
    prompts = {"query": f"Instruct: {INSTRUCTION}\nQuery:", "document": ""}
    settings = {"prompts": prompts, "default_prompt_name": None, "similarity_fn_name": "cosine"}
    write_json(folder / "config_sentence_transformers.json", settings)


def bert_reranker(folder: Path) -> None:
    tokenizer = wordpiece(is_cased=False, max_length=64)
    save_transformer(folder, "BertForSequenceClassification", BERT | {"num_labels": 1}, tokenizer)


def bert_classifier(folder: Path) -> None:
    config = BERT | {"id2label": dict(enumerate(["contradiction", "entailment", "neutral"]))}
    # The positions are the limit.
    tokenizer = wordpiece(is_cased=False, max_length=512)
    save_transformer(folder, "BertForSequenceClassification", config, tokenizer)


def xlm_roberta_reranker(folder: Path) -> None:
    config = XLM_ROBERTA | {"num_labels": 1}
    save_cross_encoder(
        folder, lambda plain: save_transformer(plain, "XLMRobertaForSequenceClassification", config, unigram())
    )


def modernbert_reranker(folder: Path) -> None:
    save_modernbert(folder, "ModernBertForSequenceClassification", {"num_labels": 1})
    edit_json(folder / "config.json", MODERNBERT_OLD_KEYS, without=("rope_parameters", "layer_types"))


def qwen3_reranker(folder: Path) -> None:
    tokenizer = qwen_tokenizer(400, max_length=256)
    tokenizer.chat_template = RERANKER_TEMPLATE
    config = QWEN3 | {"max_position_embeddings": 512, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    save_cross_encoder(
        folder,
        lambda plain: save_transformer(plain, "Qwen3ForCausalLM", config, tokenizer),
        # This is not the template's default, so that the two can be told apart.
        prompts={"query": "Retrieve passages that answer the query"},
        default_prompt_name="query",
        activation_fn=torch.nn.Identity(),
    )


def qwen3_classifier(folder: Path) -> None:
    config = QWEN3 | {"max_position_embeddings": 128, "num_labels": 1}
    save_transformer(folder, "Qwen3ForSequenceClassification", config, qwen_tokenizer(VOCAB, max_length=96))


def rounded(values: Any) -> Any:
    return [round(value, 6) for value in values.tolist()] if values.ndim else round(values.item(), 6)


def tokenize(model: Any, item: str | tuple[str, str], prompt_name: str | None = None) -> Json:
    prompt = model.prompts.get(prompt_name or model.default_prompt_name)
    features = model.preprocess([item], prompt=prompt)
    whole = model.preprocess([item], prompt=prompt, processing_kwargs={"text": {"truncation": False}})
    case = {"tokens": features["input_ids"][0].tolist()}
    if isinstance(item, tuple):
        case["token_types"] = features["token_type_ids"][0].tolist() if "token_type_ids" in features else None
    return case | {"is_truncated": whole["input_ids"].shape[1] > len(case["tokens"])}


def longest_that_fits(tokenize_text: Callable[[str], Json]) -> str:
    words = PASSAGE.split()
    starts = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    text = next(start for start in starts if not tokenize_text(start)["is_truncated"])
    assert len(tokenize_text(text)["tokens"]) > LONG_CASE_TOKENS
    return text


def text_cases(model: Any) -> list[Json]:
    long = longest_that_fits(lambda text: tokenize(model, text))
    inputs: list[tuple[str, str | None]] = [
        (text, None) for text in ["the river", "", SPACED, MIXED_CASE, SCRIPTS, long, PASSAGE]
    ]
    if model.prompts["query"]:
        inputs += [("Where is the bridge?", "query"), ("the river", "document"), (PASSAGE, "query")]
    return [
        {"text": text, "prompt_name": name}
        | tokenize(model, text, name)
        | {"embedding": rounded(model.encode(text, prompt_name=name))}
        for text, name in inputs
    ]


def pair_cases(model: Any) -> list[Json]:
    query = "Where is the bridge?"
    long = longest_that_fits(lambda text: tokenize(model, (query, text)))
    pairs = [("the river", "the sea"), (query, ""), ("", "the sea"), (SPACED, SPACED), ("WHICH River", MIXED_CASE)]
    pairs += [("河 🙂", SCRIPTS), (query, long), (query, PASSAGE), (QUESTION, PASSAGE), (PASSAGE, QUESTION)]
    return [
        {"query": pair[0], "document": pair[1]}
        | tokenize(model, pair)
        | {"logits": rounded(model.predict(pair, activation_fn=torch.nn.Identity()).reshape(-1))}
        | {"score": rounded(model.predict(pair))}
        for pair in pairs
    ]


def write_expected(folder: Path, is_embedder: bool) -> None:
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = (SentenceTransformer if is_embedder else CrossEncoder)(str(folder), device="cpu", model_kwargs=settings)
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())
    expected = {
        "made_with": {name: version(name) for name in ["sentence-transformers", "transformers", "torch"]},
        "max_length": model.max_seq_length,
        "texts": text_cases(model) if is_embedder else [],
        "pairs": [] if is_embedder else pair_cases(model),
    }
    write_compact_json(folder / "expected.json", expected)


def write_compact_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    embedders = [bert_mean, bert_dense, bert_prompts, xlm_roberta, modernbert, qwen3_embedding]
    scorers = [bert_reranker, xlm_roberta_reranker, modernbert_reranker, qwen3_reranker]
    scorers += [bert_classifier, qwen3_classifier]
    for make in embedders + scorers:
        folder = HERE / make.__name__
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(zlib.crc32(make.__name__.encode()))
        make(folder)
        tokenizer = folder / "tokenizer.json"
        write_compact_json(tokenizer, json.loads(tokenizer.read_text(encoding="utf-8")))
        write_expected(folder, is_embedder=make in embedders)


if __name__ == "__main__":
    main()
