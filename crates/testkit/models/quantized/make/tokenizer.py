"""The byte-level BPE tokenizer that all the checkpoints share."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .files import write_json

MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("e", "r"), ("i", "n")]
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXT_TOKENS = 256 + len(MERGES)
SIZE = TEXT_TOKENS + len(SPECIALS)
EOS_ID = SIZE - 1
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write(folder: Path) -> None:
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "bos_token": None,
        "eos_token": SPECIALS[-1],
        "pad_token": SPECIALS[0],
        "chat_template": CHATML,
    }
    write_json(folder / "tokenizer_config.json", config)
