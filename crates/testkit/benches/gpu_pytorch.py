# mypy: disable-error-code="import-not-found, no-untyped-call"
"""PyTorch's attention and its GEMMs in FP8, with the shapes and the names of `hilt check --timings`.

Attention is timed with each of PyTorch's kernels that can run it, and the fastest counts. Its keys and values are
contiguous, and Hilt's are paged. The GEMMs are cuBLAS's, with one scale for each operand, and with no bias or gate.
"""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gpu_server
import random_model
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# As in Hilt's timings, turns range over this many bytes, so that the L2 cache does not hold them.
SPREAD = 400 << 20
ROUNDS = 5
TURNS = 40
# Each has its sequences, their new tokens, and all their tokens.
ATTENTION = {
    "decode 1": (1, 1, 1000),
    "decode 32": (32, 1, 1000),
    "decode 256": (256, 1, 1000),
    "prefill 8": (8, 1000, 1000),
    "prefill 1 of 8000": (1, 8000, 8000),
}
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
# Llama-3.1-8B's layers, as inputs and outputs.
LAYERS = {"qkv": (4096, 6144), "o": (4096, 4096), "gate_up": (4096, 28672), "down": (14336, 4096)}
ROWS = [512, 8192]


def microseconds(work: Callable[[Any], object], copies: Sequence[Any]) -> float:
    def run_turns() -> None:
        for copy in itertools.islice(itertools.cycle(copies), TURNS):
            work(copy)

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


def noise(*shape: int) -> Any:
    return 4 * torch.rand(shape, dtype=torch.bfloat16, device="cuda") - 2


def attention(config: random_model.Config, sequences: int, new: int, context: int) -> dict[str, Any]:
    dim = config["head_dim"]
    query = noise(sequences, config["num_attention_heads"], new, dim)
    kv_shape = (2, sequences, config["num_key_value_heads"], context, dim)
    layers = [noise(*kv_shape) for _ in range(min(TURNS, math.ceil(SPREAD / (2 * math.prod(kv_shape)))))]

    def attend(layer: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(query, *layer, is_causal=new > 1, enable_gqa=True)

    times = {}
    for backend in BACKENDS:
        # A kernel that cannot run these shapes warns, and then raises.
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):
            times[backend.name] = microseconds(attend, layers)
    fastest = min(times, key=times.__getitem__)
    return {"microseconds": times[fastest], "kernel": fastest}


def fp8_gemm(rows: int, inputs: int, outputs: int) -> dict[str, Any]:
    def in_fp8(*shape: int) -> Any:
        return (100 * noise(*shape)).to(torch.float8_e4m3fn)

    x = in_fp8(rows, inputs)
    scale = torch.tensor(1e-3, device="cuda")
    matrices = [in_fp8(outputs, inputs).t() for _ in range(math.ceil(SPREAD / (inputs * outputs)))]

    def multiply(matrix: Any) -> Any:
        return torch._scaled_mm(x, matrix, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)

    return {"microseconds": microseconds(multiply, matrices)}


def timings() -> Iterator[dict[str, Any]]:
    for shape, config in random_model.SHAPES.items():
        for work, sizes in ATTENTION.items():
            yield {"name": f"{shape} attention, {work}", **attention(config, *sizes)}
    if torch.cuda.get_device_capability() >= (8, 9):
        for (layer, (inputs, outputs)), rows in itertools.product(LAYERS.items(), ROWS):
            yield {"name": f"llama-3.1-8b in fp8 {layer}, {rows} rows", **fp8_gemm(rows, inputs, outputs)}


def main() -> None:
    arguments = gpu_server.parser(__doc__).parse_args()
    results = []
    for timing in timings():
        print(timing, flush=True)
        results.append(timing)
    gpu_server.save(results, arguments.json)


if __name__ == "__main__":
    main()
