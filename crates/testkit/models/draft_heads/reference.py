"""What a draft head guesses, in plain PyTorch, with no cache.

`transformers` runs the model and its kind of layer, but has no heads. Those follow vLLM and SGLang: at position i a
head reads hidden state i and token i + 1, and its output stands in for the hidden state at the next position.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

Json = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass
class Head:
    # Gives the head's hidden states, from the model's output for some tokens.
    read: Callable[[Any], Tensor]
    # Takes hidden states and the tokens after them. Gives the last position's logits, and what it passes on.
    forward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    # The model's token for each of those logits.
    tokens: Tensor


def load_model(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def read_folder(folder: Path) -> tuple[Json, Tensors]:
    stored = load_file(folder / "model.safetensors")
    tensors = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in stored.items()}
    return json.loads((folder / "config.json").read_text()), tensors


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def within(tensors: Tensors, module: str) -> Tensors:
    return {name.removeprefix(f"{module}."): value for name, value in tensors.items() if name.startswith(f"{module}.")}


def one_layer_decoder(config: Json, layer: Tensors, final_norm: Tensor) -> Any:
    """A decoder of the model's family that has only this layer of attention."""
    config = config | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "tie_word_embeddings": True}
    config |= {"layer_types": ["full_attention"], "num_nextn_predict_layers": 0}
    tensors = {f"model.layers.0.{name}": value for name, value in layer.items()}
    tensors["model.norm.weight"] = final_norm.clone()
    tensors["model.embed_tokens.weight"] = torch.zeros(config["vocab_size"], config["hidden_size"])
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(name) / "model.safetensors")
        return load_model(Path(name)).model


def mtp_head(folder: Path, model: Any) -> Head:
    config, tensors = read_folder(folder)
    if "mtp.fc.weight" in tensors:
        own = within(tensors, "mtp")
        enorm, hnorm = 1 + own["pre_fc_norm_embedding.weight"], 1 + own["pre_fc_norm_hidden.weight"]
        projection = own["fc.weight"]
        decoder = one_layer_decoder(config, within(own, "layers.0"), own["norm.weight"])
    else:
        own = within(tensors, f"model.layers.{config['num_hidden_layers']}")
        enorm, hnorm = own["enorm.weight"], own["hnorm.weight"]
        projection = own["eh_proj.weight"]
        decoder = one_layer_decoder(config, own, own["shared_head.norm.weight"])
    eps = config["rms_norm_eps"]

    def forward(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = model.get_input_embeddings()(tokens)
        joined = torch.cat([rms_norm(embeddings, enorm, eps), rms_norm(hidden, hnorm, eps)], -1)
        normed = decoder(inputs_embeds=(joined @ projection.T)[None], use_cache=False).last_hidden_state[0, -1]
        return model.lm_head(normed), normed

    # The last of the hidden states has been through the model's final norm.
    return Head(lambda output: output.hidden_states[-1][0], forward, torch.arange(config["vocab_size"]))


def eagle3_head(folder: Path, model: Any, depths: list[int]) -> Head:
    """It reads the residual stream after each of these numbers of layers."""
    config, tensors = read_folder(folder)
    layer = within(tensors, "midlayer") | within(tensors, "layers.0")
    shape = LlamaConfig(**config.get("transformer_layer_config", config))
    rope = LlamaRotaryEmbedding(shape)
    embeddings = tensors.get("embed_tokens.weight", model.get_input_embeddings().weight)
    lm_head = tensors.get("lm_head.weight", model.lm_head.weight)

    def norm(x: Tensor, module: str) -> Tensor:
        return rms_norm(x, (tensors | layer)[f"{module}.weight"], shape.rms_norm_eps)

    def linear(x: Tensor, module: str) -> Tensor:
        return x @ (tensors | layer)[f"{module}.weight"].T

    def read(output: Any) -> Tensor:
        states = [output.hidden_states[depth][0] for depth in depths]
        if config.get("fc_norm"):
            states = [norm(state, f"fc_norm.{index}") for index, state in enumerate(states)]
        joined = torch.cat(states, -1)
        return linear(norm(joined, "input_norm") if config.get("norm_before_fc") else joined, "fc")

    def attention(x: Tensor) -> Tensor:
        q, k, v = (linear(x, f"self_attn.{p}_proj").unflatten(-1, (-1, shape.head_dim)).transpose(0, 1) for p in "qkv")
        q, k = apply_rotary_pos_emb(q[None], k[None], *rope(x, torch.arange(len(x))[None]))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v[None], is_causal=True, enable_gqa=True)
        return linear(mixed[0].transpose(0, 1).flatten(1), "self_attn.o_proj")

    def forward(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        normed = norm(hidden, "hidden_norm")
        x = normed if config.get("norm_before_residual") else hidden
        x = x + attention(torch.cat([norm(embeddings[tokens], "input_layernorm"), normed], -1))
        normed = norm(x, "post_attention_layernorm")
        gated = torch.nn.functional.silu(linear(normed, "mlp.gate_proj")) * linear(normed, "mlp.up_proj")
        output = (x + linear(gated, "mlp.down_proj"))[-1]
        normed = norm(output, "norm")
        return lm_head @ normed, normed if config.get("norm_output") else output

    return Head(read, forward, torch.arange(len(lm_head)) + tensors.get("d2t", 0))


def draft(model: Any, head: Head, tokens: list[int], bias: Tensor, length: int) -> list[tuple[int, float]]:
    """The greedy guesses that follow these tokens, each with its logprob. `bias` is added to the model's logits."""
    hidden = head.read(model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False))
    next_tokens = tokens[1:]
    guesses = []
    for _ in range(length):
        logits, passed_on = head.forward(hidden, torch.tensor(next_tokens))
        best = int((logits + bias[head.tokens]).argmax())
        guesses.append((int(head.tokens[best]), round(float(logits.log_softmax(-1)[best]), 4)))
        hidden = torch.cat([hidden, passed_on[None]])
        next_tokens = [*next_tokens, guesses[-1][0]]
    return guesses
