"""Starts `hilt serve` on loopback, and talks to it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@contextmanager
def serving(
    binary: str, model: str, config: str = "", *flags: str, core: int | None = None, log: IO[str] | None = None
) -> Iterator[str]:
    """Gives the server's URL. `config` is the text of its YAML file. Its default store is a new, empty one.

    With `core` it runs on that core alone. With `log` its log goes there.
    """
    with tempfile.NamedTemporaryFile("w", buffering=1) as file, tempfile.TemporaryDirectory() as data:
        file.write(f"{config}\n")
        command = [
            *([] if core is None else ["taskset", "--cpu-list", str(core)]),
            binary,
            "serve",
            *filter(None, [model]),
            "--port",
            "0",
            "--config",
            file.name,
            "--log-level",
            "error",
            *flags,
        ]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env={**os.environ, "XDG_DATA_HOME": data}
        ) as server:
            try:
                ready = re.search(r"http://\S+", server.stdout.readline() if server.stdout else "")
                if not ready:
                    sys.exit("the server did not start")
                yield ready.group()
            finally:
                server.terminate()


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)
