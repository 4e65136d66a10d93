"""These jobs time torch on the same shapes: a compiled model in a CUDA graph, and transformers."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from accelerator import torch_llama
from accelerator.jobs import K, Record, Setup, Turn

TOLERANCE = 0.05  # of the logits' norm, between two models that each round to bfloat16
_SAMPLES = 3


def own_model(setup: Setup, turn: Turn, *, mode: str) -> Iterator[Record]:
    """Yields whether `torch_llama` has transformers' logits, and if so the time of its step.

    `mode` is "eager", "compiled", or "tuned", where torch writes and tunes the products itself. Two
    layers are checked, and the timed model runs the same functions on copies of those.
    """
    torch.set_grad_enabled(False)
    config, context, steps = setup.config("target"), setup.context(1), 2 if setup.tiny else 32
    functions: Any = (torch_llama.layer, torch_llama.head)
    if mode != "eager":
        torch._inductor.config.coordinate_descent_tuning = mode == "tuned"
        # On a CPU, Inductor would spend minutes in a C++ compiler.
        how = {"backend": "aot_eager" if setup.tiny else "inductor", "dynamic": False}
        functions = [torch.compile(each, fullgraph=True, **how) for each in functions]
    reference = _random_model(setup, config | {"num_hidden_layers": 2})
    layers, ends = torch_llama.weights_of(reference)
    capacity = -(-(context + (1 + _SAMPLES) * steps) // 64) * 64  # no more than the run needs
    model = torch_llama.Llama(config, (layers, ends), functions, capacity)

    text, errors = torch.randint(config["vocab_size"], (1, 16), device=reference.device), []
    model.at.zero_()
    for token, expected in zip(text[0], reference(text).logits[0].float(), strict=True):
        model.token.copy_(token)
        model.step()
        errors.append((model.logits[0] - expected).norm() / expected.norm())
    error = torch.stack(errors).nan_to_num(1.0).max().item()
    status = "passed" if error <= TOLERANCE else "wrong"
    yield {"name": "transformers' logits", "status": status, "error": error, "tolerance": TOLERANCE}
    if status == "wrong":
        return
    turn()

    depth = range(config["num_hidden_layers"])
    layers = [{name: weight.clone() for name, weight in layers[i % 2].items()} for i in depth]
    model = torch_llama.Llama(config, (layers, ends), functions, capacity)
    model.at.fill_(context)

    def decode() -> None:
        for _ in range(steps):
            model.step()

    _, *times = (_seconds(decode) / steps for _ in range(1 + _SAMPLES))
    if not model.logits.isfinite().all():
        raise FloatingPointError("the logits are not finite, so nothing is timed")
    record = {"name": "a step", "status": "timed", "seconds": statistics.median(times)}
    yield record | {"samples": times, "context": context, "cuda_graph": model.at.is_cuda}


def library(setup: Setup, turn: Turn) -> Iterator[Record]:
    """Yields the median time of a round in transformers: plain, and with four drafts."""
    turn()
    target, draft = (_random_model(setup, setup.config(role)) for role in ("target", "draft"))
    schedule = {"num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0.0}
    draft.generation_config.update(num_assistant_tokens=K, **schedule)
    ids = torch.randint(target.config.vocab_size, (1, setup.context(1)), device=target.device)
    starts: list[float] = []  # of the target's passes; `generate` waits for the device after each
    drafts: list[None] = []
    target.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    draft.register_forward_pre_hook(lambda *_: drafts.append(None))
    usual = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    for name, options in ("plain", {}), ("assisted", {"assistant_model": draft}):
        for _ in "warm-up", "timed":
            del starts[:], drafts[:]
            target.generate(ids, max_new_tokens=12 if setup.tiny else 40, **usual, **options)
        seconds = statistics.median(b - a for a, b in itertools.pairwise(starts))
        record = {"name": f"a round, {name}", "status": "timed", "seconds": seconds}
        yield record | {"rounds": len(starts), "drafts": len(drafts)}


def _random_model(setup: Setup, config: dict[str, Any]) -> Any:
    """Returns a Llama of transformers in bfloat16, with its weights drawn on the device."""
    torch.manual_seed(0)
    spread = config["hidden_size"] ** -0.5
    parsed = transformers.AutoConfig.for_model(**config, initializer_range=spread)
    with torch.device("cuda" if setup.machine["platform"] == "gpu" else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(parsed, dtype=torch.bfloat16).eval()


def _seconds(run: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - began
