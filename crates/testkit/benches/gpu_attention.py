# mypy: disable-error-code="import-not-found, no-untyped-call"
"""PyTorch's attention, at the shapes and under the names that `hilt check --timings` has for Hilt's.

Its keys and values are contiguous, and Hilt's are paged.
"""

import itertools
import math
import statistics

import gpu_server
import random_model
import torch

# As in Hilt's timings, turns range over this many bytes of KV, so that the L2 cache does not hold them.
SPREAD = 400 << 20
CONTEXT = 1000
ROUNDS = 5
TURNS = 100
# Each has its sequences and their new tokens.
WORK = {"decode 1": (1, 1), "decode 32": (32, 1), "decode 256": (256, 1), "prefill 8": (8, CONTEXT)}


def microseconds(config: random_model.Config, sequences: int, new: int) -> float:
    dim = config["head_dim"]
    query = torch.randn((sequences, config["num_attention_heads"], new, dim), dtype=torch.bfloat16, device="cuda")
    kv_shape = (2, sequences, config["num_key_value_heads"], CONTEXT, dim)
    copies = math.ceil(SPREAD / (2 * math.prod(kv_shape)))
    layers = [torch.randn(kv_shape, dtype=torch.bfloat16, device="cuda") for _ in range(copies)]

    def run_turns() -> None:
        for keys, values in itertools.islice(itertools.cycle(layers), TURNS):
            torch.nn.functional.scaled_dot_product_attention(query, keys, values, is_causal=new > 1, enable_gqa=True)

    # The turns are replayed as a graph, or Python would be what is timed.
    run_turns()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_turns()
    times = []
    for _ in range(ROUNDS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / TURNS)
    return float(statistics.median(times))


def main() -> None:
    arguments = gpu_server.parser(__doc__).parse_args()
    results = []
    for shape, config in random_model.SHAPES.items():
        for work, (sequences, new) in WORK.items():
            results.append({"name": f"{shape} attention, {work}", "microseconds": microseconds(config, sequences, new)})
            print(results[-1], flush=True)
    gpu_server.save(results, arguments.json)


if __name__ == "__main__":
    main()
