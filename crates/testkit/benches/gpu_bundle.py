"""Runs Hilt's checks and timings on a GPU machine that has no Rust and no network.

Each stage takes under nine minutes and can be run alone. It writes STAGE.json, and a log for each of its jobs.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from gpu_server import save
from gpu_stages import STAGES, Job, Run

STAGE_SECONDS = 520
# How Hilt refuses Hopper's kernels on another GPU.
NOT_HOPPER = "Hopper's kernels need compute capability 9.0"


def library_path() -> str:
    """Adds the folders of NVIDIA's wheels, where PyTorch's copy of cuBLAS is."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels.submodule_search_locations if wheels else None) or []
    folders = [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))


def execute(command: list[str], variables: dict[str, str], log: Path, seconds: float) -> int | None:
    """Gives the exit code, or None if the deadline passed. Nothing that the command started outlives it."""
    # A job that is killed cannot remove its own files, and a model's take many gigabytes.
    with log.open("w") as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = {**os.environ, "LD_LIBRARY_PATH": library_path(), "TMPDIR": scratch, **variables}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_job(job: Job, log: Path, seconds: float) -> dict[str, Any]:
    if job.obstacle:
        return {"status": "skipped", "reason": job.obstacle}
    data = log.with_suffix(".json")
    data.unlink(missing_ok=True)
    command = [*job.command, *(["--json", str(data)] if job.writes_json else [])]
    start = time.monotonic()
    code = execute(command, job.environment, log, seconds)
    result: dict[str, Any] = {"status": "passed", "command": command, "seconds": round(time.monotonic() - start, 1)}
    output = log.read_text(errors="replace")
    if code is None:
        result |= {"status": "failed", "reason": f"it had not ended after {seconds:.0f} seconds"}
    elif code != 0 and NOT_HOPPER in output:
        result |= {"status": "skipped", "reason": NOT_HOPPER}
    elif code != 0:
        result |= {"status": "failed", "reason": f"it exited with {code}: {output[-2000:].strip()}"}
    if data.exists():
        # The deadline may have come while it was being written.
        with contextlib.suppress(json.JSONDecodeError):
            result["results"] = json.loads(data.read_text())
        data.unlink()
    return result


def run_stage(stage: str, run: Run, only: str, seconds: float) -> list[str]:
    """Gives the status of each job. The stage's file is rewritten after each, so that a lost machine loses little."""
    end = time.monotonic() + seconds
    jobs = [job for job in STAGES[stage](run) if only in job.name]
    file = run.results / f"{stage}{f'-only-{only}' if only else ''}.json"
    results = {}
    for index, job in enumerate(jobs):
        # A job may take about twice its share of the time left, so one that hangs leaves time for the others.
        left = max(0.0, end - time.monotonic())
        allowed = left * 2 / (len(jobs) - index + 1)
        result = run_job(job, run.results / f"{stage}-{job.name}.log", allowed)
        results[job.name] = result
        save({"stage": stage, "tiny": run.is_tiny, "simulated": run.is_simulated, "jobs": results}, file)
        detail = result.get("reason") or f"{result['seconds']} s"
        print(f"{stage} {job.name}: {result['status']} ({detail})", flush=True)
    return [result["status"] for result in results.values()]


def main() -> None:
    stages = "\n".join(f"  {name:12}{stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser("run", description=__doc__, epilog=f"stages:\n{stages}")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all in order")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the jobs whose names have this in them")
    parser.add_argument("--results", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="the time allowed for each stage")
    parser.add_argument("--tiny", action="store_true", help="use sizes that the simulator can run")
    arguments = parser.parse_intermixed_args()
    for stage in arguments.stages:
        if stage not in STAGES:
            parser.error(f"there is no stage `{stage}`; there are: {', '.join(STAGES)}")

    # Exiting this way kills the job under way, which has a session of its own and so gets no signal itself.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    run = Run(arguments.tiny, "HILT_CUDA_SIM" in os.environ, arguments.results.resolve())
    run.results.mkdir(parents=True, exist_ok=True)
    statuses = []
    for stage in arguments.stages or STAGES:
        statuses += run_stage(stage, run, arguments.only, arguments.seconds)
    if not statuses:
        sys.exit(f"no job has `{arguments.only}` in its name")
    print(", ".join(f"{statuses.count(status)} {status}" for status in ["passed", "failed", "skipped"]))
    sys.exit("failed" in statuses)


if __name__ == "__main__":
    main()
