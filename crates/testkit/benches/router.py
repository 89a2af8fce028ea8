"""Starts `vllm-router` on loopback. It must be installed beside this Python, or be on the path."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WORKER_CONFIG = "cache_transceiver_config: {backend: DEFAULT}\ninternal_request_auth_key: only ever on loopback"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def routing(*flags: str) -> Iterator[str]:
    """Gives the router's URL, once it has found its workers."""
    program = shutil.which("vllm-router", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not program:
        sys.exit("this needs vllm-router; install it with pip")
    port = free_port()
    listen = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    checks = "--worker-startup-check-interval 1 --health-check-interval-secs 1 --log-level error"
    with subprocess.Popen([program, *listen.split(), *checks.split(), *flags], stdout=subprocess.DEVNULL) as router:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while not is_healthy(url):
                if router.poll() is not None or time.monotonic() > deadline:
                    sys.exit("the router did not start")
                time.sleep(0.1)
            yield url
        finally:
            router.kill()


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=10).close()
    except OSError:
        return False
    return True
