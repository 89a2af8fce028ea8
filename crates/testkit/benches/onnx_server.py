# mypy: disable-error-code="import-not-found, import-untyped"
"""Serves `/v1/embeddings` on ONNX Runtime, with mean pooling and normalization, as a peer for race_embeddings.py.

Needs onnxruntime, tokenizers, orjson, starlette and uvicorn[standard].
"""

import argparse
import base64
from collections.abc import Iterator

import numpy as np
import onnxruntime
import orjson
import uvicorn
from numpy.typing import NDArray
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from tokenizers import Tokenizer


def batches(lengths: list[int], max_tokens: int, max_padding: float) -> Iterator[list[int]]:
    """Groups the inputs' indices, longest first, within a limit on the padded size and on the share of padding."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            padded = (len(batch) + 1) * lengths[batch[0]]
            if padded > max_tokens or tokens + lengths[index] < (1 - max_padding) * padded:
                yield batch
                batch, tokens = [], 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


class Embedder:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.tokenizer = Tokenizer.from_file(args.tokenizer)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(args.max_length)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = args.threads
        self.session = onnxruntime.InferenceSession(args.model, options, providers=["CPUExecutionProvider"])
        self.input_names = [each.name for each in self.session.get_inputs()]

    def embed(self, inputs: list[list[int]]) -> list[NDArray[np.float32]]:
        lengths = [len(ids) for ids in inputs]
        vectors = {}
        for batch in batches(lengths, self.args.batch_tokens, self.args.max_padding):
            ids, mask, types = np.zeros((3, len(batch), lengths[batch[0]]), np.int64)
            for row, index in enumerate(batch):
                ids[row, : lengths[index]] = inputs[index]
                mask[row, : lengths[index]] = 1
            arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            hidden = self.session.run(None, {name: arrays[name] for name in self.input_names})[0]
            for row, index in enumerate(batch):
                # Once normalized, the sum is the mean.
                total = hidden[row, : lengths[index]].sum(axis=0)
                vectors[index] = total / np.linalg.norm(total)
        return [vectors[index] for index in range(len(inputs))]

    async def embeddings(self, request: Request) -> Response:
        """Computes on the event loop, which saves a handover: one request at a time has all the threads."""
        body = orjson.loads(await request.body())
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        inputs = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        is_base64 = body.get("encoding_format") == "base64"
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.tobytes()).decode() if is_base64 else vector,
            }
            for index, vector in enumerate(self.embed(inputs))
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, inputs)))
        reply = {"object": "list", "model": body.get("model"), "data": data, "usage": usage}
        return Response(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file whose first output is the last hidden state")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=256, help="longer inputs are cut to this many tokens")
    parser.add_argument("--batch-tokens", type=int, default=512, help="the most tokens in a batch, with its padding")
    parser.add_argument("--max-padding", type=float, default=0.05, help="the largest share of a batch that is padding")
    args = parser.parse_args()

    app = Starlette(routes=[Route("/v1/embeddings", Embedder(args).embeddings, methods=["POST"])])
    uvicorn.run(app, host="127.0.0.1", port=args.port, log_level="error", access_log=False)


if __name__ == "__main__":
    main()
