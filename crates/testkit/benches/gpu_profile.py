"""Nsight Compute on the five kernels that take longest in two layers of a real model's shape.

One run times every launch. Then each of the five has its longest launch profiled in full, into a report for `ncu-ui`.
"""

import argparse
import csv
import http.client
import itertools
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import gpu_server
import gpu_speed
import random_model

KERNELS = 5
# Several rounds of the workload.
LAUNCHES = 2000
METRIC = "gpu__time_duration.sum"
# Kernels are launched one by one, in the same order every time. A step takes long while it is profiled.
CONFIG = "cuda_graph_config: null\ndisable_overlap_scheduler: true\nhealth_config: {stall_timeout_s: 600}\n"


def profile(arguments: argparse.Namespace, model: Path, log: Path, options: list[str]) -> None:
    """Keeps a server busy until ncu has profiled the launches that `options` ask for, and has killed it."""
    # The start-up check is another process, whose launches are not wanted.
    ncu = ["ncu", "--target-processes", "application-only", "--kill", "yes", "--log-file", str(log), *options]
    config = model / "hilt.yaml"
    config.write_text(CONFIG)
    flags = ["--port", "0", "--config", str(config), "--store", f"sqlite://{model / 'store.db'}"]
    # ncu saves and restores all of the server's memory for each pass over a kernel.
    flags += ["--free-gpu-memory-fraction", "0.02", *gpu_server.cuda_flags(arguments.kernels)]
    command = [*ncu, arguments.binary, "serve", str(model), *flags]
    workload = gpu_speed.TINY if arguments.tiny else gpu_speed.REAL
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        urls = (match.group() for line in server.stdout or [] if (match := re.search(r"http://\S+", line)))
        url = next(urls, None)
        try:
            while url:
                gpu_speed.seconds(url, workload.prompts(1, workload.context), workload.steps // 2, gpu_speed.GREEDY)
        except (OSError, http.client.HTTPException) as error:
            print(f"the server has ended: {error}", flush=True)
    print(*(line for line in log.read_text().splitlines() if line.startswith("==ERROR==")), sep="\n")


def nanoseconds_by_kernel(log: Path) -> dict[str, list[float]]:
    """The time of each launch, in order. ncu's own messages come before the table's header."""
    table = itertools.dropwhile(lambda line: not line.startswith('"ID"'), log.read_text().splitlines())
    times = defaultdict(list)
    for row in csv.DictReader(table):
        if row["Metric Name"] == METRIC:
            times[row["Kernel Name"]].append(float(row["Metric Value"].replace(",", "")))
    return times


def main() -> None:
    parser = gpu_server.parser(__doc__)
    parser.add_argument("shape", choices=random_model.SHAPES)
    parser.add_argument("--reports", type=Path, required=True, help="a folder to write ncu's files to")
    arguments = parser.parse_args()
    arguments.reports.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        random_model.write(random_model.shape(arguments.shape, arguments.tiny, layers=2), model)
        log = arguments.reports / "launches.csv"
        timing = ["--metrics", METRIC, "--csv", "--print-units", "base", "--launch-count", str(LAUNCHES)]
        profile(arguments, model, log, timing)
        times = nanoseconds_by_kernel(log)
        if not times:
            sys.exit("ncu timed no launch")

        total = sum(map(sum, times.values()))
        results = []
        for kernel in sorted(times, key=lambda kernel: -sum(times[kernel]))[:KERNELS]:
            launches = times[kernel]
            report = arguments.reports / f"{kernel}.ncu-rep"
            report.unlink(missing_ok=True)
            longest = ["--kernel-name", kernel, "--launch-skip", str(launches.index(max(launches)))]
            in_full = ["--launch-count", "1", "--set", "full", "--export", str(report)]
            profile(arguments, model, report.with_suffix(".log"), [*longest, *in_full])
            if not report.exists():
                sys.exit(f"ncu wrote no report of {kernel}")
            results.append({"kernel": kernel, "launches": len(launches), "share_of_time": sum(launches) / total})
            gpu_server.save(results, arguments.json)


if __name__ == "__main__":
    main()
