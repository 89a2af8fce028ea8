"""Follows each guide in docs/guides, by running the code blocks of its Markdown in order, in an empty folder.

- An `sh` block is run by bash, and must succeed. The variables that it exports reach later blocks.
- An `sh` block with a line that starts `hilt serve` replaces the guide's last server. It gets a free port, which
  later blocks get in place of 8000.
- A `text` block is the output of the `sh` block before it. Its lines must appear in order, and `...` matches anything.
- A block in another language is added to the file that its first line names, as in `# hilt.yaml`.
- A block that cannot run here has `<!-- Not run in CI: REASON -->` on the line before it. Any other block fails.
"""

import functools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import codex_cli_bin
import pytest
from conftest import BINARY, DEV_BINARY, EMBEDDER, MODEL, RERANKER, ROOT, TINY, skip_without_hub

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
TIMEOUT_S = 120
# Only its config is downloaded.
INSPECTED_MODEL = "HuggingFaceTB/SmolLM3-3B"

# What runs in place of the models that are too slow here, or that cannot be downloaded.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": MODEL,
    "bartowski/SmolLM2-360M-Instruct-GGUF:Q4_K_M": shlex.quote(str(TINY / "quantized/gguf_llama/model.gguf")),
    # An agent's prompt outgrows any small model's context, so its replies are scripted.
    "hilt serve Qwen/Qwen3-Coder-30B-A3B-Instruct": f"{shlex.quote(str(DEV_BINARY))} serve --backend fake",
}
SCRIPTED_REPLIES = ["It describes the project."]
# These keep Codex from calling any server but Hilt.
CODEX_OFFLINE = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", trace_exporter = "none", metrics_exporter = "none" }
features = { plugins = false, apps = false }
"""
# A developer's own settings, which would change what a guide's commands do or whom they call.
PRIVATE_PREFIXES = ("HILT_", "XDG_", "CODEX_", "OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "OTEL_")

FENCED_BLOCK = re.compile(
    r"^(?: *<!-- Not run in CI: (?P<reason>\S[^\n]*) -->\n)? *```(?P<language>[^\n]*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
FILE_NAME = re.compile(r"# (?:~/)?([\w.][\w./-]*)\n")


@dataclass
class Block:
    language: str
    text: str
    output: str | None = None


def blocks_to_run(markdown):
    blocks = []
    previous = None
    for match in FENCED_BLOCK.finditer(markdown):
        block = Block(match["language"], match["text"])
        if match["reason"]:
            previous = None
        elif block.language == "text" and previous and previous.language == "sh":
            previous.output = block.text
            previous = None
        else:
            assert block.language == "sh" or FILE_NAME.match(block.text), f"neither run nor marked:\n{match[0]}"
            blocks.append(block)
            previous = block
    assert not re.search(r"^ *(```|~~~)", FENCED_BLOCK.sub("", markdown), re.MULTILINE), "a fence was not understood"
    return blocks


def assert_output(expected, output):
    lines = iter(output.splitlines())
    for wanted in filter(None, expected.splitlines()):
        pattern = ".*".join(map(re.escape, wanted.split("...")))
        assert any(re.fullmatch(pattern, line) for line in lines), f"`{wanted}` is not in the output:\n{output}"


class Terminal:
    """A reader's shell, whose home and working folder are `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.server = None
        self.port = None
        programs = folder / "bin"
        programs.mkdir()
        (programs / "hilt").symlink_to(Path(BINARY).resolve())
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / ".codex").mkdir()
        (folder / ".codex/config.toml").write_text(CODEX_OFFLINE)
        path = [programs, Path(sys.executable).parent, Path(codex_cli_bin.__file__).parent / "bin", os.environ["PATH"]]
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        self.environment = {
            "HF_HOME": str(cache / "huggingface"),
            **{name: value for name, value in os.environ.items() if not name.startswith(PRIVATE_PREFIXES)},
            "HOME": str(folder),
            "PATH": os.pathsep.join(map(str, path)),
            "HILT_FAKE_REPLIES": json.dumps(SCRIPTED_REPLIES),
        }

    def follow(self, block):
        if block.language != "sh":
            with (self.folder / FILE_NAME.match(block.text)[1]).open("a") as file:
                file.write(self.adapt(block.text))
            return
        is_server = re.search(r"^hilt serve ", block.text, re.MULTILINE)
        output = self.start_server(block.text) if is_server else self.run(block.text)
        if block.output:
            assert_output(block.output, output)
        else:
            assert is_server or "curl" not in block.text, f"curl hides errors, so show the output of:\n{block.text}"

    def adapt(self, text):
        for original, stand_in in STAND_INS.items():
            text = text.replace(original, stand_in)
        if ":8000" in text:
            assert self.port, f"no server has been started for:\n{text}"
            text = text.replace(":8000", f":{self.port}")
        return text

    def start(self, script, log):
        """Each shell leads a process group, so that all that it starts can be stopped."""
        with log.open("w") as output:
            return subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", script],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def run(self, commands):
        log = self.folder / "output.log"
        shell = self.start(f"{self.adapt(commands)}env -0 > ~/exported", log)
        try:
            status = shell.wait(TIMEOUT_S)
        finally:
            stop(shell)
        assert status == 0, f"{commands}\n{log.read_text()}"
        self.environment = dict(
            entry.split("=", 1) for entry in (self.folder / "exported").read_text().split("\0")[:-1]
        )
        return log.read_text()

    def start_server(self, commands):
        self.stop_server()
        log = self.folder / "server.log"
        script = re.sub(r"^(\S*hilt\S* serve) ", r"\1 --port 0 ", self.adapt(commands), flags=re.MULTILINE)
        # `wait` keeps the shell alive for a server that the guide puts in the background.
        self.server = self.start(f"{script}wait", log)
        deadline = time.monotonic() + TIMEOUT_S
        while not (ready := re.search(r"Hilt is ready.*://127\.0\.0\.1:(\d+)\n", log.read_text())):
            assert self.server.poll() is None and time.monotonic() < deadline, f"{commands}\n{log.read_text()}"
            time.sleep(0.05)
        self.port = ready[1]
        return log.read_text()

    def stop_server(self):
        if self.server:
            stop(self.server)
        self.server = None
        self.port = None


def stop(shell):
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    shell.wait()


@functools.cache
def require(model):
    if not Path(model).is_dir():
        skip_without_hub(model)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_the_commands_work(guide, tmp_path):
    blocks = blocks_to_run(guide.read_text())
    assert blocks
    commands = "".join(block.text for block in blocks)
    for original, stand_in in STAND_INS.items():
        commands = commands.replace(original, stand_in)
    for model in [MODEL, EMBEDDER, RERANKER, INSPECTED_MODEL]:
        if model in commands:
            require(model)
    terminal = Terminal(tmp_path)
    try:
        for block in blocks:
            terminal.follow(block)
    finally:
        terminal.stop_server()


@pytest.mark.parametrize("name", ["from-vllm.md", "from-llama-cpp.md"])
def test_the_tables_name_only_flags_that_hilt_has(name):
    """Hilt's flags are in the column `Hilt`, or in the column `Flags` where both servers have them."""
    usage = subprocess.run([BINARY, "serve", "--help"], capture_output=True, text=True, check=True).stdout
    flags = set()
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs/guides" / name).read_text(), re.MULTILINE):
        rows = [[cell.strip() for cell in row.split("|")] for row in table.splitlines()]
        for heading, *cells in zip(*rows, strict=True):
            if heading in ("Hilt", "Flags"):
                flags.update(re.findall(r"`(--[\w-]+)", " ".join(cells)))
    assert flags and flags <= set(re.findall(r"--[\w-]+", usage))


@pytest.mark.parametrize(
    "markdown",
    [
        "```python\nprint(1)\n```\n",
        "```text\nThe output of nothing.\n```\n",
        "<!-- Not run in CI: -->\n```console\nvllm serve\n```\n",
        "<!-- Not run in CI: it needs vLLM. -->\n```sh\nvllm serve\n```\n```text\nIts output.\n```\n",
        "~~~sh\nfalse\n~~~\n",
    ],
)
def test_a_block_that_is_neither_run_nor_marked_fails(markdown):
    with pytest.raises(AssertionError):
        blocks_to_run(markdown)


@pytest.mark.parametrize("block", [Block("sh", "false | cat\ntrue\n"), Block("sh", "echo one\n", "two\n")])
def test_a_command_that_fails_or_prints_something_else_fails(block, tmp_path):
    with pytest.raises(AssertionError):
        Terminal(tmp_path).follow(block)
