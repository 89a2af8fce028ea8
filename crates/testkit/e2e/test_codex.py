"""The real Codex CLI, against a scripted executor: its prompt outgrows any small model's context."""

import json
import os
import subprocess
from pathlib import Path

import codex_cli_bin
from conftest import serving

CONFIG = """
model = "hilt-model"
model_provider = "hilt"
model_providers.hilt = {{ name = "Hilt", base_url = "{url}/v1", wire_api = "responses" }}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false }}
"""
CALL = {"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}
REPLIES = [f"<think>\nLook.\n</think>\n\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>", "I have read it."]


def test_it_finishes_a_tool_call(tmp_path):
    (tmp_path / "note.txt").write_text("from the file")
    with serving("--max-seq-len", "100000", "--reasoning-parser", "think", replies=REPLIES) as url:
        (tmp_path / "config.toml").write_text(CONFIG.format(url=url))
        codex = Path(codex_cli_bin.__file__).parent / "bin/codex"
        command = [
            codex,
            "exec",
            "--json",
            "--strict-config",
            "--skip-git-repo-check",
            "-s",
            "read-only",
            "Read the note.",
        ]
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "CODEX_HOME": str(tmp_path)}
        run = subprocess.run(
            command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True, timeout=120
        )
    assert run.returncode == 0, run.stdout + run.stderr
    events = [json.loads(line) for line in run.stdout.splitlines()]
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert "from the file" in items["command_execution"]["aggregated_output"], run.stdout + run.stderr
    assert items["agent_message"]["text"] == "I have read it." and events[-1]["type"] == "turn.completed"
