"""Measures how drafters fare under a policy that reinforcement learning changes at every step.

    python experiments/changing_policy.py tinyshakespeare.txt runs/policy

A small language model is trained on the text, and an EAGLE drafter for it. REINFORCE then updates
the model twenty times towards writing in capitals. Each version is sampled with three drafters: the
first EAGLE, a copy that is trained further on the rollouts so far, and the suffix drafter over
those rollouts.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float
from matplotlib.figure import Figure

import specjax as sj
from specjax import training

LENGTH, OPENING, PROMPTS, SAMPLES = 64, 16, 8, 4
REFRESH_STEPS = 8
COMPILATION = "/jax/core/compile/backend_compile_duration"

POLICY_OPTIMIZER, DRAFTER_OPTIMIZER = optax.adam(3e-4), optax.adam(1e-3)


def reward(rollouts: sj.Rollouts) -> Float[Array, " batch"]:
    """Returns the share of capital letters in each rollout. Each token is a byte."""
    is_capital = (rollouts.tokens >= ord("A")) & (rollouts.tokens <= ord("Z"))
    return (is_capital & rollouts.mask).sum(axis=1) / rollouts.mask.sum(axis=1)


@jax.jit
def reinforce(policy: Any, moments: Any, rollouts: sj.Rollouts) -> tuple[Any, Any, Array]:
    """Returns the weights and optimizer state after one REINFORCE step, and the mean reward.

    The baseline of a rollout is the mean reward of its prompt's rollouts.
    """
    rewards = reward(rollouts).reshape(PROMPTS, SAMPLES)
    advantage = (rewards - rewards.mean(axis=1, keepdims=True)).reshape(-1, 1)

    def loss(params: Any) -> Array:
        logits = policy.with_params(params).forward(rollouts.tokens[:, :-1])
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, rollouts.tokens[:, 1:])
        return jnp.mean(advantage * surprise, where=rollouts.mask[:, 1:])

    updates, moments = POLICY_OPTIMIZER.update(jax.grad(loss)(policy.params), moments)
    return optax.apply_updates(policy.params, updates), moments, rewards.mean()


def pretrain(text: str, out: Path, steps: int) -> tuple[Any, Any, training.Texts]:
    """Trains the first policy and its drafter in float32, and returns them with held-out text."""
    model = training.language_model(layers=2, width=96, context_length=LENGTH)
    texts = training.read(text, model, length=LENGTH)
    train = functools.partial(training.train, texts=texts, steps=steps, save_every=500)
    train(model, None, folder=out / "policy")
    policy = sj.load(out / "policy", backend="xla")
    drafter = train(sj.drafters.Eagle.create(policy), policy, folder=out / "drafter").drafter
    return policy, drafter, texts.split()[1]


def plot(acceptance: dict[str, list[float]], rewards: list[float], path: Path) -> None:
    """Saves a plot of each drafter's acceptance, and of the reward, by version of the policy."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for (name, values), marker in zip(acceptance.items(), "os^", strict=True):
        left.plot(values, marker=marker, markersize=4, label=name)
    left.set(ylabel="Accepted share of the tested drafts", ylim=(0, 1))
    left.legend(frameon=False, ncols=3, loc="upper center", columnspacing=1)
    right.plot(rewards, color="0.3")
    right.set(ylabel="Reward: share of capitals", ylim=(0, 1))
    for axes in left, right:
        axes.set(xlabel="Version of the policy", xticks=range(0, len(rewards), 5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Runs the updates, prints a line for each, and saves the plot."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the first weights and the plot")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--steps", type=int, default=1000, help="of training, before the updates")
    a = parser.parse_args()

    policy, drafter, held_out = pretrain(a.text.read_text(encoding="utf-8-sig"), a.out, a.steps)
    moments = POLICY_OPTIMIZER.init(policy.params)
    refreshed = training.init(drafter, DRAFTER_OPTIMIZER, jax.random.key(0))
    frozen, suffix = refreshed.drafter, sj.drafters.Suffix(capacity=2**14)

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    acceptance: dict[str, list[float]] = {}
    rewards = []
    for version in range(a.updates + 1):
        rows = (version * PROMPTS + i for i in range(PROMPTS))
        prompts = [held_out.tokens[row % len(held_out), :OPENING] for row in rows]
        options = {"n": SAMPLES, "temperature": 1.0, "seed": version, "max_new_tokens": 48}
        drafts = {"Frozen EAGLE": frozen, "Refreshed EAGLE": refreshed.drafter, "Suffix": suffix}
        # All three are exact, so any of them may feed the update.
        for name, draft in drafts.items():
            rollouts = sj.rollout(policy, prompts, draft=draft, k=4, **options)
            accepted, tested = map(sum, jax.device_get((rollouts.accepted, rollouts.tested)))
            acceptance.setdefault(name, []).append(accepted / max(tested, 1))

        params, moments, mean = reinforce(policy, moments, rollouts)
        policy = policy.with_params(params, version=version + 1)
        suffix, texts = suffix.extend(rollouts), training.annotate(frozen, policy, rollouts)
        for _ in range(REFRESH_STEPS):
            refreshed, _ = training.train_step(
                refreshed, policy, texts, optimizer=DRAFTER_OPTIMIZER
            )

        rewards.append(float(mean))
        shares = ", ".join(f"{name} {values[-1]:.2f}" for name, values in acceptance.items())
        print(
            f"version {version}: reward {mean:.2f}; {shares}; {events.count(COMPILATION)} compiled"
        )
        events.clear()
    plot(acceptance, rewards, a.out / "acceptance.png")


if __name__ == "__main__":
    main()
