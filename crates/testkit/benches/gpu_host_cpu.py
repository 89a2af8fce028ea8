"""The speed of a GPU machine's own CPU, from 1 to 16 threads, on two layers of Llama-3.1-8B's shapes."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import gpu_server
import gpu_speed
import random_model
from server import serving

THREADS = [1, 2, 4, 8, 16]


def main() -> None:
    arguments = gpu_server.parser(__doc__).parse_args()
    workload = gpu_speed.TINY if arguments.tiny else replace(gpu_speed.REAL, context=256, steps=16)
    cores = len(os.sched_getaffinity(0))
    results = []
    with tempfile.TemporaryDirectory() as folder:
        random_model.write(random_model.shape("llama-3.1-8b", arguments.tiny, layers=2), Path(folder))
        for threads in (count for count in THREADS if count <= cores):
            with serving(arguments.binary, folder, "", "--backend", "cpu", "--threads", str(threads)) as url:
                prefill = workload.context / workload.prefill_seconds(url, 1, workload.context)
                decoding = 1 / workload.step_seconds(url, 1, workload.context, gpu_speed.GREEDY)
            results.append(
                {"threads": threads, "prefill_tokens_per_second": prefill, "decoding_tokens_per_second": decoding}
            )
            print(results[-1], flush=True)
            gpu_server.save(results, arguments.json)


if __name__ == "__main__":
    main()
