"""Each family's processor from `transformers`, around a small tokenizer and a short chat template."""

from typing import Any

import transformers
from conversations import QUESTIONS, Json
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

ORDINARY_TOKENS = 296
HALVES: Json = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

SMOLVLM_TEMPLATE = """<|im_start|>
{%- for message in messages %}
    {{- message.role | capitalize }}
    {%- if message.content is string %}{{ ': ' + message.content }}
    {%- else %}
        {{- ':' if message.content[0].type == 'image' else ': ' }}
        {%- for part in message.content %}
            {%- if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<end_of_utterance>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""

QWEN_TEMPLATE = """{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}{{ message.content }}
    {%- else %}
        {%- for part in message.content %}
            {%- if part.type in ['image', 'image_url'] %}<|vision_start|><|image_pad|><|vision_end|>
            {%- elif part.type == 'text' %}{{ part.text }}{% endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# Gemma 3 has no system turn, so the system's text goes at the start of the first user turn.
GEMMA3_TEMPLATE = """{{- bos_token }}
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- for message in (messages if system is none else messages[1:]) %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' }}
    {%- if loop.first and system is not none %}{{ (system if system is string else system[0].text) + '\\n\\n' }}
    {%- endif %}
    {%- if message.content is string %}{{ message.content | trim }}
    {%- else %}
        {%- for part in message.content %}
            {%- if part.type == 'image' %}<start_of_image>{% elif part.type == 'text' %}{{ part.text | trim }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

GEMMA4_TEMPLATE = """{{- bos_token }}
{%- for message in messages %}
    {{- '<|turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' }}
    {%- if message.content is string %}{{ message.content | trim }}
    {%- else %}
        {%- for part in message.content %}
            {%- if part.type == 'image' %}<|image|>{% elif part.type == 'text' %}{{ part.text | trim }}{% endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"""


def tokenizer(named: dict[str, str], others: list[str], adds_bos: bool = False, **extra: str) -> Any:
    """A byte-level BPE whose special tokens come last. `extra` has those that a processor asks for by name."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=ORDINARY_TOKENS, initial_alphabet=alphabet, show_progress=False)
    # As in the real tokenizers, the line breaks around an image merge with those that the template writes.
    backend.train_from_iterator([*QUESTIONS, *["\n\n", "\n\n\n", "user", "model"] * 100], trainer)
    backend.add_special_tokens([*named.values(), *extra.values(), *others])
    if adds_bos:
        bos = named["bos_token"]
        special = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **named)


def smolvlm_tokenizer() -> Any:
    named = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    return tokenizer(named, ["<|endoftext|>", "<global-img>", *tiles, "<fake_token_around_image>", "<image>"])


def idefics3(image_seq_len: int, **settings: Any) -> Any:
    images = transformers.Idefics3ImageProcessor(**settings)
    return transformers.Idefics3Processor(images, smolvlm_tokenizer(), image_seq_len, SMOLVLM_TEMPLATE)


def smolvlm(image_seq_len: int, **settings: Any) -> Any:
    images, videos = transformers.SmolVLMImageProcessor(**settings), transformers.SmolVLMVideoProcessor()
    return transformers.SmolVLMProcessor(images, smolvlm_tokenizer(), videos, image_seq_len, SMOLVLM_TEMPLATE)


def qwen(**settings: Any) -> Any:
    others = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"]
    tokens = tokenizer({"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}, others)
    images = transformers.Qwen2VLImageProcessor(merge_size=2, temporal_patch_size=2, **HALVES | settings)
    return transformers.Qwen3VLProcessor(images, tokens, transformers.Qwen3VLVideoProcessor(), QWEN_TEMPLATE)


def gemma_tokenizer(others: list[str], **extra: str) -> Any:
    return tokenizer({"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}, others, adds_bos=True, **extra)


def gemma3(image_seq_length: int, side: int) -> Any:
    extra = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens = gemma_tokenizer(["<start_of_turn>", "<end_of_turn>"], **extra)
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side}, resample=2, **HALVES)
    return transformers.Gemma3Processor(images, tokens, GEMMA3_TEMPLATE, image_seq_length)


def gemma4(prefix: str, max_soft_tokens: int, patch_size: int) -> Any:
    """`prefix` starts the names of the classes, and is `Gemma4` or `Gemma4Unified`."""
    extra = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    extra |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    settings: Json = {"max_soft_tokens": max_soft_tokens, "patch_size": patch_size, "pooling_kernel_size": 3}
    return getattr(transformers, f"{prefix}Processor")(
        feature_extractor=getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
        image_processor=getattr(transformers, f"{prefix}ImageProcessor")(**settings),
        tokenizer=gemma_tokenizer(["<|turn>", "<turn|>", "<|video|>"], **extra),
        video_processor=getattr(transformers, f"{prefix}VideoProcessor")(),
        chat_template=GEMMA4_TEMPLATE,
        image_seq_length=max_soft_tokens,
    )
