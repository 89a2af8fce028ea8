"""The real templates of the model families, against `transformers`.

The tokenizer is the tiny `llama3`'s with the family's markers added. `test_family_vocabularies.py` has real ones.
"""

import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import transformers
from conftest import DEV_BINARY, TINY, post, serving
from inputs_for_templates import as_the_template_wants, on_the_wire
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from packages import llama_cpp_template, trl_template, xinference_template


@dataclass(frozen=True)
class Markers:
    """Each is a list of tokens with spaces between them."""

    # The first one ends the assistant's turn.
    of_turns: str
    # Tests run with these special and not, since a tokenizer may have them either way.
    of_calls: str = ""


GEMMA3 = Markers("<end_of_turn> <start_of_turn>")
GEMMA4 = Markers(
    "<turn|> <|turn> <|think|> <|tool> <tool|> <|tool_response> <tool_response|>",
    '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
)
GLM = Markers(
    "<|user|> <|assistant|> <|system|> <|observation|> [gMASK] <sop> /nothink",
    "<arg_key> </arg_key> <arg_value> </arg_value> <think> </think> <tool_call> </tool_call>",
)
MINIMAX = Markers("[e~[ ]~b] ]~!b[", "<minimax:tool_call> </minimax:tool_call> <think> </think>")
MISTRAL = Markers(
    "</s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CONTENT] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]"
)
PHI = Markers("<|end|> <|user|> <|assistant|> <|system|> <|tool|> <|/tool|>", "<|tool_call|> <|/tool_call|>")
PHI4 = Markers("<|im_end|> <|im_start|> <|im_sep|>")
DEEPSEEK = Markers(
    "<｜end▁of▁sentence｜>",
    "<｜User｜> <｜Assistant｜> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> "
    "<｜tool▁sep｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜> <think> </think>",
)
KIMI = Markers(
    "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
    "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> "
    "<|tool_call_end|> <think> </think>",
)
LFM2 = Markers(
    "<|im_end|> <|im_start|> <|tool_list_start|> <|tool_list_end|> <|tool_response_start|> <|tool_response_end|>",
    "<|tool_call_start|> <|tool_call_end|> <think> </think>",
)
QWEN = Markers("<|im_end|> <|im_start|>", "<tool_call> </tool_call> <think> </think>")
GRANITE = Markers("<|end_of_text|> <|start_of_role|> <|end_of_role|>", "<tool_call> </tool_call>")
NEMOTRON_V2 = Markers("<SPECIAL_12> <SPECIAL_11> <SPECIAL_10>")


def generated_by_mistral_common(reasons):
    """Mistral's own template for the version of its tokenizer that Ministral 3 has."""
    off = dict.fromkeys(["spm", "audio_support", "plain_thinking_support"], False)
    absent = ["default_system_prompt", "model_settings_fields", "reasoning_effort_values", "reasoning_effort_default"]
    on = {"image_support": True, "use_special_token_variables": True, "thinking_support": reasons}
    return generate_chat_template(tokenizer_version=TokenizerVersion.v13, **off, **on, **dict.fromkeys(absent))


@dataclass(frozen=True)
class Model:
    template: Callable[[], str]
    markers: Markers
    has_tools: bool = True
    # Whether the template writes the reasoning of a turn that has calls.
    writes_reasoning: bool = False
    # Whether the prompt opens reasoning that the template does not write.
    opens_reasoning: bool = False


def from_trl(name, markers, **options):
    return Model(partial(trl_template, name), markers, **options)


def from_llama_cpp(name, markers, **options):
    return Model(partial(llama_cpp_template, name), markers, **options)


def from_xinference(name, markers, **options):
    return Model(partial(xinference_template, name), markers, **options)


def kimi_template(name):
    """llama.cpp's copy keeps a list of ids, which `transformers` refuses to change. This reads the messages' ids."""
    template = re.sub(r"{%- set _ = tool_response_queue.*?%}", "", llama_cpp_template(name))
    template = re.sub(r"set formatted_id = .*? -%}", "set formatted_id = tool_call['id'] -%}", template)
    return re.sub(r"set tool_call_id = .*? -%}", "set tool_call_id = message.tool_call_id -%}", template)


MODELS = {
    "deepseek-v3": from_trl("deepseekv3_v3", DEEPSEEK),
    "deepseek-v3-0324": from_trl("deepseekv3_v4", DEEPSEEK),
    "deepseek-r1": from_trl("deepseekv3", DEEPSEEK, opens_reasoning=True),
    "deepseek-r1-0528": from_trl("deepseekv3_v2", DEEPSEEK),
    "deepseek-v3.1": from_trl("deepseekv3_v5", DEEPSEEK, opens_reasoning=True),
    "deepseek-v3.2-exp": from_trl("deepseekv3_v6", DEEPSEEK, opens_reasoning=True),
    "kimi-k2-as-released": from_llama_cpp("moonshotai-Kimi-K2", KIMI),
    "kimi-k2-instruct": Model(partial(kimi_template, "Kimi-K2-Instruct"), KIMI),
    "kimi-k2-thinking": Model(partial(kimi_template, "Kimi-K2-Thinking"), KIMI, writes_reasoning=True),
    "kimi-k2.5": from_xinference("Kimi-K2.5", KIMI, writes_reasoning=True),
    "lfm2-as-released": from_trl("lfm2", LFM2),
    "lfm2": from_trl("lfm2_v2", LFM2),
    "lfm2.5-instruct-as-released": from_llama_cpp("LFM2.5-Instruct", LFM2),
    "lfm2.5-instruct": from_trl("lfm2_2_5_v4", LFM2, writes_reasoning=True),
    "lfm2.5-230m": from_trl("lfm2_2_5_v2", LFM2, writes_reasoning=True),
    "lfm2.5-2.6b": from_trl("lfm2_2_5_v5", LFM2, writes_reasoning=True),
    "qwen3.5": from_trl("qwen3_5_think", QWEN, writes_reasoning=True),
    "qwen3.5-small": from_trl("qwen3_5_nothink", QWEN, writes_reasoning=True),
    "qwen3.6": from_trl("qwen3_6_v2", QWEN, writes_reasoning=True),
    "qwen3.8": from_trl("qwen3_8_v2", QWEN, writes_reasoning=True),
    "qwen3-next-instruct": from_xinference("Qwen3-Next-Instruct", QWEN),
    "qwen3-next-thinking": from_xinference("Qwen3-Next-Thinking", QWEN, writes_reasoning=True),
    "qwen3-coder-next": from_trl("qwen3_coder_next", QWEN),
    "nemotron-3-nano": from_trl("nemotron_3_nano", QWEN, writes_reasoning=True),
    "nemotron-3-super": from_trl("nemotron_3_super", QWEN, writes_reasoning=True),
    "nemotron-3-ultra": from_trl("nemotron_3_ultra", QWEN, writes_reasoning=True),
    "nemotron-nano-v2": from_llama_cpp("NVIDIA-Nemotron-Nano-v2", NEMOTRON_V2, opens_reasoning=True),
    "granite-4.0": from_llama_cpp("ibm-granite-granite-4.0", GRANITE),
    "granite-4.1": from_llama_cpp("ibm-granite-granite-4.1", GRANITE),
    "glm-4.7-flash": from_llama_cpp("GLM-4.7-Flash", GLM, writes_reasoning=True),
    "gemma-3": from_trl("gemma3", GEMMA3, has_tools=False),
    "gemma-4-e4b": from_trl("gemma4_v5", GEMMA4, writes_reasoning=True),
    "gemma-4-e4b-as-released": from_trl("gemma4_v2", GEMMA4),
    "gemma-4-31b": from_trl("gemma4_v10", GEMMA4, writes_reasoning=True),
    "gemma-4-31b-earlier": from_trl("gemma4_v9", GEMMA4, writes_reasoning=True),
    "glm-4.5": from_trl("glm4moe", GLM, writes_reasoning=True),
    "glm-4.6": from_llama_cpp("GLM-4.6", GLM, writes_reasoning=True),
    "glm-4.7": from_trl("glm4_7", GLM, writes_reasoning=True),
    "minimax-m2": from_llama_cpp("MiniMax-M2", MINIMAX, writes_reasoning=True),
    "mixtral-8x7b": from_trl("mistral", MISTRAL, has_tools=False),
    "mixtral-8x7b-later": from_trl("mistral_v2", MISTRAL, has_tools=False),
    "mixtral-8x22b": from_trl("mistral_7b_v0_3", MISTRAL),
    "mistral-nemo": from_trl("mistral_nemo", MISTRAL),
    "mistral-small-3.2": from_llama_cpp("Mistral-Small-3.2-24B-Instruct-2506", MISTRAL),
    "ministral-3-reasoning": from_llama_cpp("mistralai-Ministral-3-14B-Reasoning-2512", MISTRAL, writes_reasoning=True),
    "mistral-common-v13": Model(partial(generated_by_mistral_common, False), MISTRAL),
    "mistral-common-v13-reasoning": Model(partial(generated_by_mistral_common, True), MISTRAL, writes_reasoning=True),
    "phi-3.5": from_trl("phi3_5", PHI, has_tools=False),
    "phi-4": from_trl("phi4", PHI4, has_tools=False),
    "phi-4-mini": from_trl("phi4_mini", PHI),
}

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "hours": {"type": "number"}}, "required": ["at"]}
PROPERTIES = {
    "city": {"type": "string", "description": "A <city> & its 'région'"},
    "zip": {"type": "string"},
    "days": {"type": ["integer", "null"], "minimum": 0.5, "default": None},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "exact": {"type": "boolean"},
    "route": {"type": "array", "items": STOP},
    "limits": {"type": "object", "additionalProperties": {"type": "integer"}},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTIONS = [
    {"name": "get_weather", "description": "The sky.", "parameters": PARAMETERS},
    {"name": "ping", "description": "Checks.", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {
    "city": ' Zürich <N>, "a": {b}\n\\n ',
    "zip": "8001",
    "days": 2,
    "unit": "F",
    "exact": True,
    "route": [{"at": "A", "hours": 1.5}, {"at": ""}],
    "limits": {"wind speed": -3},
    "note": None,
}
CALLS = [{"name": "get_weather", "arguments": ARGUMENTS}, {"name": "ping", "arguments": {}}]
IDS = ["abcdefgh1", "abcdefgh2"]

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": " Rain?\n"}
ANSWER = {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."}
CALLING = {
    "role": "assistant",
    "content": "",
    "reasoning_content": "I should look.",
    "tool_calls": [{"id": id, "type": "function", "function": call} for id, call in zip(IDS, CALLS, strict=True)],
}
RESULTS = [
    {"role": "tool", "tool_call_id": id, "name": call["name"], "content": f"dry {id}"}
    for id, call in zip(IDS, CALLS, strict=True)
]
CHATS = [[USER], [SYSTEM, USER], [SYSTEM, USER, ANSWER, USER]]
TOOL_CHATS = [
    *CHATS,
    [SYSTEM, USER, CALLING, *RESULTS],
    [USER, {**CALLING, "content": "Let me see."}, *RESULTS],
    [SYSTEM, USER, CALLING, *RESULTS, ANSWER, USER, CALLING, *RESULTS],
]


def make_folder(model, tmp_path, are_special=True):
    folder = shutil.copytree(TINY / "llama3", tmp_path / "model")
    of_turns = model.markers.of_turns.split()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<s>", eos_token=of_turns[0])
    tokenizer.add_tokens(of_turns, special_tokens=True)
    tokenizer.add_tokens(model.markers.of_calls.split(), special_tokens=are_special)
    tokenizer.chat_template = model.template()
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": len(tokenizer)}))
    return folder, tokenizer


def reference(tokenizer, messages, tools, **options):
    messages = as_the_template_wants(tokenizer.chat_template, messages, tools)
    # The templates of DeepSeek V3.1 and Kimi K2.5 have another name for the switch.
    if "enable_thinking" in options and "enable_thinking" not in tokenizer.chat_template:
        options["thinking"] = options["enable_thinking"]
    return tokenizer.apply_chat_template(messages, tools=tools, **options)


def check_ids(url, tokenizer, has_tools):
    requests = [(chat, None) for chat in CHATS] + [(chat, TOOLS) for chat in TOOL_CHATS if has_tools]
    for messages, tools in requests:
        for switch in [{}, {"enable_thinking": True}, {"enable_thinking": False}]:
            expected = reference(tokenizer, messages, tools, add_generation_prompt=True, **switch)["input_ids"]
            request = {"messages": on_the_wire(messages), "tools": tools, "chat_template_kwargs": switch}
            ids = post(f"{url}/tokenize", request)["tokens"]
            assert tokenizer.decode(ids) == tokenizer.decode(expected)
            assert ids == expected


def rendered_reply(tokenizer, opens_reasoning=False):
    """What the template writes for a turn of calls, after the prompt that asks for that turn."""
    options = {"tokenize": False, "enable_thinking": True}
    if opens_reasoning:
        whole = reference(tokenizer, [USER, CALLING], TOOLS, **options)
        calls = re.findall("<｜tool▁calls▁begin｜>.*?<｜tool▁calls▁end｜>|<TOOLCALL>.*?</TOOLCALL>", whole, re.S)[-1]
        return f"{CALLING['reasoning_content']}\n</think>\n\n{calls}"
    prompt = reference(tokenizer, [USER], TOOLS, add_generation_prompt=True, **options)
    whole = reference(tokenizer, [USER, CALLING], TOOLS, **options)
    if '''"'" + arg_value + "'"''' in tokenizer.chat_template:
        # LFM2.5's first templates escape nothing, so a backslash that they write would be read as an escape.
        prompt, whole = (text.replace("\\", "\\\\") for text in [prompt, whole])
    return whole[len(os.path.commonprefix([prompt, whole])) :]


def check_calls(url, writes_reasoning):
    """The fake backend keeps to a grammar, so one that ruled the scripted reply out would change the calls."""
    strict = [{"type": "function", "function": {**function, "strict": True}} for function in FUNCTIONS]
    for options in [{}, {"tools": strict}, {"tool_choice": "required"}, {"tools": strict, "tool_choice": "required"}]:
        request = {"messages": [USER], "tools": TOOLS, "enable_thinking": True, "max_tokens": 500, **options}
        choice = post(f"{url}/v1/chat/completions", request)["choices"][0]
        message = choice["message"]
        calls = [call["function"] for call in message["tool_calls"]]
        assert [{**call, "arguments": json.loads(call["arguments"])} for call in calls] == CALLS, (options, message)
        assert (choice["finish_reason"], message["content"] or None) == ("tool_calls", None)
        assert message.get("reasoning") == (CALLING["reasoning_content"] if writes_reasoning else None)


CASES = [
    pytest.param(model, are_special, id=name if are_special else f"{name}, not special")
    for name, model in MODELS.items()
    for are_special in [True, False]
    if are_special or (model.has_tools and model.markers.of_calls)
]


@pytest.mark.parametrize(("model", "are_special"), CASES)
def test_prompts_have_the_ids_of_transformers_and_rendered_calls_parse_back(model, are_special, tmp_path):
    folder, tokenizer = make_folder(model, tmp_path, are_special)
    reply = rendered_reply(tokenizer, model.opens_reasoning) if model.has_tools else "unused"
    with serving(folder, "--max-seq-len", "8192", replies=[reply]) as url:
        check_ids(url, tokenizer, model.has_tools)
        if model.has_tools:
            check_calls(url, model.writes_reasoning or model.opens_reasoning)


def agent_request(text):
    """As agents send it: a user's turn straight after the results, and a reply that was cut short in its reasoning."""
    function = {"name": "ping", "arguments": json.dumps({f"key{text}": f"VALUE{text}"})}
    call = {"id": "a-long-call-id", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": f"SYSTEM{text}"},
        {"role": "user", "content": f"USER{text}"},
        {"role": "assistant", "content": None, "reasoning": "Hm"},
        {"role": "user", "content": f"AGAIN{text}"},
        {"role": "assistant", "content": None, "reasoning": f"Hm{text}", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": f"RESULT{text}"},
        {"role": "user", "content": f"STOP{text}"},
    ]
    return {"messages": messages, "tools": [{"function": {**FUNCTIONS[1], "description": f"TOOL{text}"}}]}


@pytest.mark.parametrize(("model", "are_special"), CASES)
def test_an_agents_history_is_kept_and_its_text_stays_text(model, are_special, tmp_path):
    folder, tokenizer = make_folder(model, tmp_path, are_special)
    markers = f"{model.markers.of_turns} {model.markers.of_calls}".split()
    if not are_special:
        # Clients send these back as text, and templates look for them there.
        markers = [marker for marker in markers if marker.strip("</>") not in ["think", "tool_call"]]
    with serving(folder, "--backend", "fake", program=DEV_BINARY) as url:
        plain, typed = (post(f"{url}/tokenize", agent_request(text))["tokens"] for text in ["", "".join(markers)])
    text = tokenizer.decode(plain)
    assert all(word in text for word in ["SYSTEM", "USER", "AGAIN", "VALUE", "RESULT", "STOP", "TOOL"]), text
    ids = set(tokenizer.convert_tokens_to_ids(markers))
    assert [id for id in typed if id in ids] == [id for id in plain if id in ids]
