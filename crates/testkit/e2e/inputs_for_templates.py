"""What a user of `transformers` has to do to a conversation for some templates. Hilt does the same by itself."""

import itertools
import json


def as_the_template_wants(template, messages, tools):
    if "block['thinking']" in template and "reasoning_content" not in template:
        messages = [*map(with_thinking_chunks, messages)]
    if not tools:
        return messages
    functions = [tool["function"] for tool in tools]
    if "message['tools']" in template:
        return for_phi_4_mini(messages, functions)
    if "<｜tool▁sep｜>" in template:
        return for_deepseek(template, messages, functions)
    if "<|tool_call_argument_begin|>" in template:
        return with_kimis_ids(messages, restarts_in_each_turn="loop.index0" in template)
    if "List of tools" in template and "tool_calls" not in template:
        return with_calls_as_text(messages, python_calls)
    return messages


def on_the_wire(messages):
    """Arguments are strings there."""

    def as_text(call):
        return {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}

    return [
        {**turn, "tool_calls": [*map(as_text, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in messages
    ]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def with_calls_as_text(messages, write):
    def with_calls(turn):
        return {**turn, "content": turn["content"] + write([call["function"] for call in turn["tool_calls"]])}

    return [with_calls(turn) if "tool_calls" in turn else turn for turn in messages]


def with_thinking_chunks(turn):
    """Ministral 3 Reasoning's template reads reasoning only as a part of the content."""
    if "reasoning_content" not in turn:
        return turn
    chunks = [{"type": "thinking", "thinking": turn["reasoning_content"]}, {"type": "text", "text": turn["content"]}]
    return {**turn, "content": chunks}


def split_system(messages, default):
    if messages[0]["role"] == "system":
        return messages[0], messages[1:]
    return {"role": "system", "content": default}, messages


def for_phi_4_mini(messages, functions):
    """Its template takes the tools as a string in the system message, and past calls as the assistant's text."""
    system, turns = split_system(messages, "You are a helpful assistant with some tools.")
    turns = with_calls_as_text(turns, lambda calls: f"<|tool_call|>{dumps(calls)}<|/tool_call|>")
    return [{**system, "tools": dumps(functions)}, *turns]


def for_deepseek(template, messages, functions):
    """Its templates take arguments as strings, and the tools as a part of the system message."""
    is_fenced = "```json" in template

    def section(calls):
        layout = (
            "function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```"
            if is_fenced
            else "{name}<｜tool▁sep｜>{arguments}"
        )
        written = [f"<｜tool▁call▁begin｜>{layout.format(**call)}<｜tool▁call▁end｜>" for call in calls]
        return "<｜tool▁calls▁begin｜>" + ("\n" if is_fenced else "").join(written) + "<｜tool▁calls▁end｜>"

    guide = "\n\n## Tools\nYou can call these tools:\n\n"
    for function in functions:
        guide += f"### {function['name']}\nDescription: {function['description']}\n\n"
        guide += f"Parameters: {dumps(function['parameters'])}\n\n"
    example = section({"name": f"{tool}_name", "arguments": f"{tool}_arguments"} for tool in ["tool", "next_tool"])
    guide += f"To call one or more tools, write exactly this format:\n{example}\n\n"
    guide += "Each name must be that of a tool above. Its arguments must be a JSON object that matches its Parameters."

    system, turns = split_system(on_the_wire(messages), "")
    if "'assistant' and message['content'] is none" in template:
        turns = with_calls_as_text(turns, section)
    return [{**system, "content": system["content"] + guide}, *turns]


def with_kimis_ids(messages, restarts_in_each_turn):
    indices = itertools.count()
    new_ids = {}
    renamed = []
    for turn in messages:
        if restarts_in_each_turn:
            indices = itertools.count()
        if "tool_calls" in turn:
            calls = turn["tool_calls"]
            new_ids = {call["id"]: f"functions.{call['function']['name']}:{next(indices)}" for call in calls}
            turn = {**turn, "tool_calls": [{**call, "id": new_ids[call["id"]]} for call in calls]}
        if "tool_call_id" in turn:
            turn = {**turn, "tool_call_id": new_ids[turn["tool_call_id"]]}
        renamed.append(turn)
    return renamed


def python_calls(calls):
    """LFM2's first templates write no calls. Its later ones write them so."""

    def keyword(name, value):
        return f"{name}={dumps(value) if isinstance(value, list | dict) else repr(value)}"

    written = [f"{call['name']}({', '.join(itertools.starmap(keyword, call['arguments'].items()))})" for call in calls]
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"
