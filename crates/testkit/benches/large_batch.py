"""The server's memory while a 200 MB batch file is uploaded, run and downloaded. Usage: large_batch.py BINARY"""

import json
import re
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import IO, Any

from server import post, serving

TINY_MODEL = Path(__file__).parents[1] / "models/llama3"
LINES, LINE_BYTES = 50_000, 4_000
BOUNDARY = "hilt-boundary"


def peak_mb() -> float:
    """The most that the server, which is this process's only child, has ever had resident, as the kernel counts it."""
    (server,) = Path("/proc/thread-self/children").read_text().split()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server}/status").read_text())[0]) * 1024 / 1e6


def write_form(file: IO[bytes]) -> None:
    part = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="'
    file.write(f'{part}purpose"\r\n\r\nbatch\r\n{part}file"; filename="in.jsonl"\r\n\r\n'.encode())
    for index in range(LINES):
        body = {"max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}], "user": "a" * (LINE_BYTES - 170)}
        line = {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
        file.write(json.dumps(line).ljust(LINE_BYTES - 1).encode() + b"\n")
    file.write(f"\r\n--{BOUNDARY}--\r\n".encode())


def read_json(request: str | urllib.request.Request) -> Any:
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def large_file(url: str) -> None:
    print(f"a file of {LINES} requests and {LINES * LINE_BYTES / 1e6:.0f} MB\n{'':10}{'seconds':>10}{'peak MB':>10}")
    started = time.perf_counter()

    def report(stage: str) -> None:
        nonlocal started
        print(f"{stage:>10}{time.perf_counter() - started:10.1f}{peak_mb():10.0f}", flush=True)
        started = time.perf_counter()

    with tempfile.TemporaryFile() as form:
        write_form(form)
        headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}", "Content-Length": str(form.tell())}
        form.seek(0)
        report("idle")
        file = read_json(urllib.request.Request(f"{url}/v1/files", form, headers))
    report("upload")
    request = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    batch = post(f"{url}/v1/batches", request)
    report("create")
    while batch["status"] in ["validating", "in_progress", "finalizing"]:
        time.sleep(0.1)
        batch = read_json(f"{url}/v1/batches/{batch['id']}")
    assert batch["request_counts"]["completed"] == LINES, batch
    report("run")
    for file_id in [batch["output_file_id"], file["id"]]:
        with urllib.request.urlopen(f"{url}/v1/files/{file_id}/content") as content:
            assert sum(1 for _ in content) == LINES
    report("download")


def main() -> None:
    with serving(sys.argv[1], str(TINY_MODEL)) as url:
        large_file(url)


if __name__ == "__main__":
    main()
