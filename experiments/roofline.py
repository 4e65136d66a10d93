"""Times a hybrid and a mixture on a CPU, with random weights, against the memory's bandwidth.

    python experiments/roofline.py [--only hybrid mixture] [--layers N]

The hybrid has Qwen3.5-4B's shapes, and takes 8 GiB. The mixture has those of Qwen3-30B-A3B, which
would take 57 GiB, so by default it has 12 of the 48 layers and takes 15 GiB.

The roofline is the time to read a token's active weights at the bandwidth that the same run
measures. With fewer layers the head has a larger share of them, so the layers' own figure is given
too. A pass is `extend`, every token's logits and the commit of all its tokens.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from support import engines
from support.model_configs import QWEN3_5_4B, QWEN3_30B_A3B

import specjax as sj

CONFIGS = {"hybrid": QWEN3_5_4B, "mixture": QWEN3_30B_A3B | {"num_hidden_layers": 12}}
NEW_TOKENS, PASSES, WIDE = 16, 4, 5
WEIGHT_BYTES = 2  # bfloat16


def head_bytes(config: dict[str, Any]) -> int:
    """Returns the bytes of the output head, which are also those of the embedding."""
    return config["vocab_size"] * config["hidden_size"] * WEIGHT_BYTES


def active_bytes(model: sj.Model, config: dict[str, Any]) -> int:
    """Returns the bytes of the weights that one token reads. The cache is not counted."""
    unused = 0 if config["tie_word_embeddings"] else head_bytes(config)
    if "num_experts" in config:
        idle = config["num_hidden_layers"] * (config["num_experts"] - config["num_experts_per_tok"])
        unused += idle * 3 * config["hidden_size"] * config["moe_intermediate_size"] * WEIGHT_BYTES
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model)) - unused


@functools.partial(jax.jit, donate_argnames="cache")
def passes(model: sj.Model, cache: Any, blocks: jax.Array) -> tuple[Any, jax.Array]:
    """Commits chains of tokens in one loop, and returns the cache and the best next tokens."""

    def one(cache: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        count = jnp.full(1, tokens.shape[1], jnp.int32)
        block = sj.Block.chain(tokens, count)
        features, cache = model.extend(cache, block)
        best = model.logits(features, block.live).argmax(axis=-1)
        return model.commit(cache, cache.length + count), best

    return jax.lax.scan(one, cache, blocks)


@jax.jit
def head_alone(model: sj.Model, features: jax.Array) -> jax.Array:
    """Returns one token's logits."""
    return model.logits(features, jnp.ones(1, bool))


def seconds_of(run: Callable[[], Any]) -> float:
    """Returns how long a call takes, until its result is ready."""
    began = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - began


def pass_seconds(model: sj.Model, width: int) -> float:
    """Returns the mean time of a pass over `width` random tokens."""
    cache = model.empty_cache(1, PASSES * WIDE).reserved(width)
    blocks = jax.random.randint(jax.random.key(0), (PASSES, 1, width), 0, model.card.vocab_size)
    jax.block_until_ready((cache, blocks))
    return seconds_of(functools.partial(passes, model, cache, blocks)) / PASSES


def measure(model: sj.Model, config: dict[str, Any]) -> dict[str, float]:
    """Returns one repeat's figures by name. Each ratio is of times taken one after the other."""
    bandwidth, active = engines.bandwidth(model.backend.threads), active_bytes(model, config)
    decode = functools.partial(sj.generate, model, [1], max_new_tokens=NEW_TOKENS, progress=False)
    token = seconds_of(decode) / NEW_TOKENS
    project = functools.partial(head_alone, model, jnp.ones((1, config["hidden_size"])))
    head = statistics.median(seconds_of(project) for _ in range(PASSES))
    one, wide = pass_seconds(model, 1), pass_seconds(model, WIDE)
    return {
        "Memory, GB/s": bandwidth / 1e9,
        "Plain decoding, tokens/s": 1 / token,
        "Its share of the roofline": active / bandwidth / token,
        "The same without the head": (active - head_bytes(config)) / bandwidth / (token - head),
        f"A pass over {WIDE} tokens against one": wide / one,
    }


def report(name: str, config: dict[str, Any], arguments: argparse.Namespace) -> None:
    """Prints a Markdown table of one model's figures."""
    model = sj.random_model(config, dtype="bfloat16", backend=arguments.backend)
    measure(model, config)  # compiles
    repeats = [measure(model, config) for _ in range(arguments.repeats)]
    layers, active = config["num_hidden_layers"], active_bytes(model, config) / 1e9
    print(f"\n{name}: {layers} layers, {active:.2f} GB active; ", end="")
    print(f"{model.backend.name} on {model.backend.threads} threads\n")
    print("| Figure | Median | Range |\n|---|---|---|")
    for figure in repeats[0]:
        values = [each[figure] for each in repeats]
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"| {figure} | {statistics.median(values):.2f} | {spread} |", flush=True)


def main() -> None:
    """Prints the tables that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CONFIGS, default=CONFIGS, help="some models")
    parser.add_argument("--layers", type=int, help="of each model")
    parser.add_argument("--backend", default="native", help="a native back end")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or (arguments.layers is not None and arguments.layers < 1):
        parser.error("--repeats and --layers must be at least 1")
    for name in arguments.only:
        layers = arguments.layers or CONFIGS[name]["num_hidden_layers"]
        report(name, CONFIGS[name] | {"num_hidden_layers": layers}, arguments)
        jax.clear_caches()


if __name__ == "__main__":
    main()
