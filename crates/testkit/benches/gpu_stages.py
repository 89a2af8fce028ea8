"""What the GPU bundle runs: seven stages, each a list of jobs."""

import importlib.util
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpu_server import cuda_flags
from gpu_speed import SETUPS
from random_model import SHAPES

SCRIPTS = Path(__file__).resolve().parent
HILT = str(SCRIPTS.parent / "hilt")
KERNEL_SETS = ["hopper", "ampere"]
# A fault that shows only in the second mode is in graphs, overlap or early launch.
MODES = ["plain", "full"]


@dataclass
class Job:
    name: str
    command: list[str]
    # Whether the command takes `--json FILE`.
    writes_json: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    # Why it cannot run on this machine, if it cannot.
    obstacle: str | None = None


@dataclass(frozen=True)
class Run:
    is_tiny: bool
    is_simulated: bool
    results: Path


def lacks_tool(run: Run, name: str) -> str | None:
    if not shutil.which(name):
        return f"{name} is not on PATH"
    return f"{name} cannot watch the simulator" if run.is_simulated else None


def lacks_modules(*names: str) -> str | None:
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return f"Python lacks {' and '.join(missing)}" if missing else None


def lacks_torch(run: Run, *others: str) -> str | None:
    return lacks_modules("torch", *others) or ("PyTorch cannot run on the simulator" if run.is_simulated else None)


def script(run: Run, name: str, file: str, *arguments: str, obstacle: str | None = None) -> Job:
    command = [sys.executable, str(SCRIPTS / file), HILT, *(["--tiny"] if run.is_tiny else []), *arguments]
    return Job(name, command, writes_json=True, obstacle=obstacle)


def hilt_check(kernels: str, mode: str) -> list[str]:
    switches = ["--no-cuda-graphs", "--no-early-launch"] if mode == "plain" else []
    return [HILT, "check", *cuda_flags(kernels), *switches]


def check(run: Run) -> Iterator[Job]:
    """`hilt check` and a served model for each set of kernels, with graphs, overlap and early launch off, then on."""
    for mode in MODES:
        for kernels in KERNEL_SETS:
            yield Job(f"{kernels}-{mode}", hilt_check(kernels, mode))
            # Only the engine overlaps steps.
            arguments = ["--kernels", kernels, "--models", "gpt_oss", *(["--plain"] if mode == "plain" else [])]
            served = script(run, f"{kernels}-{mode}-served", "gpu_expected.py", *arguments)
            served.environment["TRTLLM_ENABLE_PDL"] = "0" if mode == "plain" else "1"
            yield served


def sanitize(run: Run) -> Iterator[Job]:
    """`hilt check` under memcheck, synccheck and racecheck."""
    obstacle = lacks_tool(run, "compute-sanitizer")
    # The slowest tool is last, where it gets the time that the others leave.
    for tool in ["memcheck", "synccheck", "racecheck"]:
        for kernels in KERNEL_SETS:
            for mode in MODES:
                command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *hilt_check(kernels, mode)]
                yield Job(f"{tool}-{kernels}-{mode}", command, obstacle=obstacle)


def accuracy(run: Run) -> Iterator[Job]:
    """Logprobs against transformers for every family and format: its saved ones, then live. Then `--deterministic`."""
    for kernels in KERNEL_SETS:
        yield script(run, f"{kernels}-saved", "gpu_expected.py", "--kernels", kernels)
    obstacle = lacks_torch(run, "transformers")
    for kernels in KERNEL_SETS:
        yield script(run, f"{kernels}-live", "gpu_accuracy.py", "--kernels", kernels, obstacle=obstacle)
    for setup in SETUPS:
        yield script(run, f"deterministic-{setup}", "gpu_deterministic.py", setup)


def timings(run: Run) -> Iterator[Job]:
    """`hilt check --timings`, beside cuBLAS and PyTorch."""
    for kernels in KERNEL_SETS:
        command = [*hilt_check(kernels, "full"), "--timings", *(["--tiny"] if run.is_tiny else [])]
        yield Job(kernels, command, writes_json=True)
    yield script(run, "pytorch", "gpu_pytorch.py", obstacle=lacks_torch(run))


def throughput(run: Run) -> Iterator[Job]:
    """Throughput over HTTP. It fails if the server fell back from the best kernels for the GPU."""
    for setup in SETUPS:
        yield script(run, setup, "gpu_speed.py", setup)


def profile(run: Run) -> Iterator[Job]:
    """Nsight Compute on the five kernels that take longest."""
    for shape in SHAPES:
        reports = str(run.results / f"profile-{shape}")
        yield script(run, shape, "gpu_profile.py", shape, "--reports", reports, obstacle=lacks_tool(run, "ncu"))


def cpu(run: Run) -> Iterator[Job]:
    """The host's CPU: `hilt check`, and its speed from 1 to 16 threads."""
    yield Job("check", [HILT, "check", "--backend", "cpu"])
    yield script(run, "threads", "gpu_host_cpu.py")


STAGES: dict[str, Callable[[Run], Iterator[Job]]] = {
    stage.__name__: stage for stage in [check, sanitize, accuracy, timings, throughput, profile, cpu]
}
