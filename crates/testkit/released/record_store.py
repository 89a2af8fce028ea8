"""Has a released `hilt-dev` fill a store. Usage: record_store.py HILT_DEV OUT_FOLDER

It writes store.sqlite, and replies.json with what the release answered when each stored object was read. It does the
same on the PostgreSQL that `.ci/postgres` starts, for store.postgres.sql and replies.postgres.json.
`tests/released/store.rs` relies on the ids and the texts here.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

RESPONSES = "/v1/responses"
BATCHES = "/v1/messages/batches"
# Nothing may expire, however much later the store is opened.
CONFIG = "store_config: {max_age_s: 3e9, batch_expiry_s: 3e9, lease_s: 1}"
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}
FAKE_REPLIES = ["Reply one.", "Reply two.", "Reply on the branch.", "Reply to a tool.", "Any other reply."]
UNFINISHED_ITEMS = 12
ITEMS_LEFT = "SELECT SUM(processing) FROM batches"


class Client:
    def __init__(self, url: str) -> None:
        self.url = url

    def send(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Gives the status and the body. The lines of a batch's results are given as a list."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, method=method)) as response:
                text = response.read().decode()
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return {"status": 404, "body": {}}
        if path.endswith("/results"):
            return {"status": 200, "body": [json.loads(line) for line in text.splitlines()]}
        return {"status": 200, "body": json.loads(text)}

    def post(self, path: str, body: dict[str, Any]) -> Any:
        reply = self.send("POST", path, body)
        assert reply["status"] == 200, body
        return reply["body"]

    def respond(self, response_id: str, **fields: Any) -> None:
        self.post(RESPONSES, {"request_id": response_id, **fields})

    def create_batch(self, params: list[dict[str, Any]]) -> str:
        """Gives the batch's path."""
        requests = [{"custom_id": f"item-{index}", "params": each} for index, each in enumerate(params)]
        return f"{BATCHES}/{self.post(BATCHES, {'requests': requests})['id']}"

    def wait(self, path: str, is_wanted: Callable[[Any], bool]) -> None:
        deadline = time.monotonic() + 120
        while not is_wanted(self.send("GET", path)["body"]):
            assert time.monotonic() < deadline, f"{path} never reached the wanted state"
            time.sleep(0.01)


@contextmanager
def serving_until_killed(binary: str, config: Path, store: str, *flags: str) -> Iterator[Client]:
    command = [binary, "serve", "--port=0", f"--config={config}", f"--store={store}", "--log-level=error"]
    command += ["--served-model-name=released", *flags]
    environment = {**os.environ, "HILT_FAKE_REPLIES": json.dumps(FAKE_REPLIES)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout
            yield Client(next(word for word in server.stdout.readline().split() if word.startswith("http://")))
        finally:
            server.kill()


def message(text: str, max_tokens: int) -> dict[str, Any]:
    return {"max_tokens": max_tokens, "temperature": 0, "messages": [{"role": "user", "content": text}]}


def has_ended(batch: Any) -> bool:
    return bool(batch["processing_status"] == "ended")


def write_responses(client: Client) -> list[str]:
    """Gives the paths that read them."""
    client.respond("resp_first", input="Turn one: é, 世界.", instructions="Be brief.", metadata={"key": "value"})
    client.respond("resp_second", input="Turn two.", previous_response_id="resp_first", temperature=0.5)
    client.respond("resp_branch", input="A branch.", previous_response_id="resp_first")
    tool_turn = [
        {"role": "user", "content": [{"type": "input_text", "text": "Is it raining?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I must look."}]},
        {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "call_1", "output": "Drizzle."},
    ]
    client.respond("resp_tools", input=tool_turn, tools=[WEATHER])
    client.respond("resp_cut_short", input="Go on.", max_output_tokens=1)
    client.respond("resp_background", input="Take your time.", background=True)
    client.wait(f"{RESPONSES}/resp_background", lambda response: response["status"] == "completed")
    client.respond("resp_deleted", input="Forget this.")
    client.send("DELETE", f"{RESPONSES}/resp_deleted")

    names = ["first", "second", "branch", "tools", "cut_short", "background", "deleted"]
    return [f"{RESPONSES}/resp_{name}{suffix}" for name in names for suffix in ["", "/input_items"]]


def write_ended_batch(client: Client) -> list[str]:
    """Gives the paths that read it."""
    batch = client.create_batch([message("Hi", 64), {"max_tokens": 1, "messages": []}, message("Hi", 1)])
    client.wait(batch, has_ended)
    return [batch, f"{batch}/results"]


def write_interrupted_work(client: Client) -> tuple[str, list[str]]:
    """Needs a server with one slot. Gives the path of a half-done batch, and the paths that read cancelled work."""
    unfinished = client.create_batch([message(f"Item {index}", 400) for index in range(UNFINISHED_ITEMS)])
    client.wait(unfinished, lambda batch: batch["request_counts"]["succeeded"] >= 2)
    # This takes the only slot, so all that follows has to wait.
    client.respond("resp_unfinished", input="Never stop.", background=True, ignore_eos=True)

    client.respond("resp_cancelled", input="Never mind.", background=True)
    client.post(f"{RESPONSES}/resp_cancelled/cancel", {})
    cancelled = client.create_batch([message("Hi", 1)] * 2)
    client.post(f"{cancelled}/cancel", {})
    client.wait(cancelled, has_ended)
    return unfinished, [f"{RESPONSES}/resp_cancelled", cancelled, f"{cancelled}/results"]


def fill(binary: str, config: Path, store: str) -> dict[str, Any]:
    """Gives the recording."""
    model = Path(__file__).parent.parent / "models/llama3"
    with serving_until_killed(binary, config, store, "--backend=fake") as client:
        paths = write_responses(client) + write_ended_batch(client)
    with serving_until_killed(binary, config, store, str(model), "--backend=cpu", "--max-batch-size=1") as client:
        unfinished, cancelled_paths = write_interrupted_work(client)
        replies = {path: client.send("GET", path) for path in paths + cancelled_paths}
        items_left = client.send("GET", unfinished)["body"]["request_counts"]["processing"]
        assert client.send("GET", f"{RESPONSES}/resp_unfinished")["body"]["status"] == "in_progress"
    batch = {"id": unfinished.rsplit("/")[-1], "items": UNFINISHED_ITEMS, "items_left": items_left}
    return {"unfinished_batch": batch, "replies": replies}


def save(recording: dict[str, Any], items_left: int, file: Path) -> None:
    assert 0 < items_left == recording["unfinished_batch"]["items_left"], "the batch went on after it was last read"
    file.write_text(json.dumps(recording, ensure_ascii=False, separators=(",", ":")) + "\n")


def record_sqlite(binary: str, config: Path, out: Path) -> None:
    store = config.with_name("store.sqlite")
    recording = fill(binary, config, f"sqlite://{store}")
    # Closing the last connection moves the write-ahead log into the main file.
    with closing(sqlite3.connect(store)) as database:
        (items_left,) = database.execute(ITEMS_LEFT).fetchone()
    save(recording, items_left, out / "replies.json")
    (out / "store.sqlite").write_bytes(store.read_bytes())


def record_postgres(binary: str, config: Path, out: Path) -> None:
    server = os.environ["HILT_TEST_POSTGRES"]
    store = f"{server}/released"
    subprocess.check_output(["psql", f"{server}/postgres", "--command=CREATE DATABASE released"])
    recording = fill(binary, config, store)
    items_left = int(subprocess.check_output(["psql", store, "--tuples-only", f"--command={ITEMS_LEFT}"]))
    save(recording, items_left, out / "replies.postgres.json")
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", store], text=True)
    # The tests run it as plain SQL on a pooled connection, so psql's commands and the session's settings are left out.
    lines = [
        line for line in dump.splitlines(keepends=True) if not line.startswith(("\n", "--", "\\", "SET ", "SELECT "))
    ]
    (out / "store.postgres.sql").write_text("".join(lines))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "hilt.yaml")
        config.write_text(CONFIG)
        for record in [record_sqlite, record_postgres]:
            record(sys.argv[1], config, Path(sys.argv[2]))


if __name__ == "__main__":
    main()
