"""This module is the peer in torch: a Llama that decodes one row from a static cache.

One layer is compiled and serves them all, which keeps the compilation short. On a GPU the whole
step, from one token to the next, is one CUDA graph, so the host never waits between steps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

Weights = dict[str, Tensor]


def weights_of(model: Any) -> tuple[list[Weights], Weights]:
    """Returns each layer's weights and the others, from a Llama of transformers."""

    def fused(*modules: Any) -> Tensor:
        return torch.cat([module.weight.detach() for module in modules])

    layers = [
        {
            "attention_norm": fused(each.input_layernorm),
            "qkv": fused(each.self_attn.q_proj, each.self_attn.k_proj, each.self_attn.v_proj),
            "out": fused(each.self_attn.o_proj),
            "mlp_norm": fused(each.post_attention_layernorm),
            "gate_up": fused(each.mlp.gate_proj, each.mlp.up_proj),
            "down": fused(each.mlp.down_proj),
        }
        for each in model.model.layers
    ]
    ends = {"embedding": model.model.embed_tokens, "norm": model.model.norm, "head": model.lm_head}
    return layers, {name: fused(module) for name, module in ends.items()}


def norm(x: Tensor, scale: Tensor) -> Tensor:
    """Returns the RMS norm of `x`, with Llama's default epsilon."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * scale


def layer(x: Tensor, w: Weights, keys: Tensor, values: Tensor, at: Tensor, turns: Tensor) -> Tensor:
    """Returns the layer's output for one token, and writes that token to slot `at` of the cache.

    `x` is [1, width], the cache is [kv_heads, capacity, dim], and `turns` holds the cosines and
    sines of each position.
    """
    kv_heads, capacity, dim = keys.shape
    heads = linear(norm(x, w["attention_norm"]), w["qkv"]).view(-1, dim)
    (cos, sin), (first, second) = turns[:, at], heads[:-kv_heads].float().chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
    keys[:, at], values[:, at] = turned[-kv_heads:, None], heads[-kv_heads:, None]

    scores = (turned[:-kv_heads].view(kv_heads, -1, dim) @ keys.mT).float() * dim**-0.5
    scores = scores.masked_fill(torch.arange(capacity, device=x.device) > at, -torch.inf)
    x = x + linear((scores.softmax(-1).to(x.dtype) @ values).view(1, -1), w["out"])
    gate, up = linear(norm(x, w["mlp_norm"]), w["gate_up"]).chunk(2, dim=-1)
    return x + linear(silu(gate) * up, w["down"])


def head(x: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
    """Returns the logits, and the likeliest token."""
    logits = linear(norm(x, w["norm"]), w["head"]).float()
    return logits, logits.argmax(-1)


class Llama:
    """A `Llama` holds the state of greedy decoding. Its cache starts as random numbers.

    Args:
        functions: `layer` and `head`, compiled or not.

    Attributes:
        step: Reads `token` at position `at`, fills `logits`, and moves both on.
    """

    def __init__(
        self,
        config: dict[str, Any],
        weights: tuple[list[Weights], Weights],
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        capacity: int,
    ) -> None:
        (self._layers, self._ends), self._functions = weights, functions
        table, dim = self._ends["embedding"], config["hidden_size"] // config["num_attention_heads"]
        shape = (config["num_key_value_heads"], capacity, dim)
        self._caches = [[table.new_empty(shape).normal_() for _ in "kv"] for _ in self._layers]
        rates = config["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        angles = torch.outer(torch.arange(capacity).float(), rates).to(table.device)
        self._turns = torch.stack([angles.cos(), angles.sin()])
        self.token, self.at = (table.new_zeros(1, dtype=torch.long) for _ in range(2))
        self.logits = table.new_zeros((1, len(table)), dtype=torch.float32)
        self.step = self._as_graph() if table.is_cuda else self._step

    def _step(self) -> None:
        (layer, head), x = self._functions, self._ends["embedding"].index_select(0, self.token)
        for weights, cache in zip(self._layers, self._caches, strict=True):
            x = layer(x, weights, *cache, self.at, self._turns)
        logits, token = head(x, self._ends)
        self.logits.copy_(logits)
        self.token.copy_(token)
        self.at.add_(1)

    def _as_graph(self) -> Callable[[], None]:
        """Captures a step. It must run first, since nothing may compile during a capture."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph.replay
