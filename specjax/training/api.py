"""`train`: steps in a loop, with held-out acceptance, checkpoints and a saved result."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from specjax.decoder.decoder import checked_target
from specjax.drafters.base import weight_bytes
from specjax.loading import load
from specjax.support.console import bar, say
from specjax.support.descriptions import describe
from specjax.support.hosts import on_first_host
from specjax.support.validation import integer, real
from specjax.training import run_folder, trainees
from specjax.training.losses import Loss, loss_for
from specjax.training.steps import TrainState, annotate, evaluate, init, train_step
from specjax.training.texts import Texts, checked_length
from specjax.training.trainees import Trainee
from specjax_models import Model, storage
from specjax_models.contract.digests import identify, text_digest, tree_digest
from specjax_models.devices.mesh import Placement, to_host

_KEPT_BYTES = 2**32  # of the target's states, which are then computed once and not once an epoch
_HELD_OUT_BATCHES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    """`Metrics` on the held-out texts, after so many steps."""

    step: int
    loss: float
    acceptance: list[float]
    agreement: list[float]

    def __str__(self) -> str:
        rates = (" ".join(f"{x:.3f}" for x in xs) for xs in (self.acceptance, self.agreement))
        return "step {:,}: held-out loss {:.3f}; acceptance by depth {}; when greedy {}".format(
            self.step, self.loss, *rates
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained:
    """`drafter` is what `specjax.load` gives for the folder. `scores` begin at step 0."""

    drafter: Trainee
    scores: list[Score]


def train(
    drafter: Trainee,
    target: Model | None,
    texts: Any,
    folder: str | os.PathLike[str],
    *,
    steps: int = 1000,
    batch_size: int = 8,
    learning_rate: float = 3e-3,
    loss: str | Loss | None = None,
    seed: int = 0,
    save_every: int = 100,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Trained:
    """Trains a learned drafter or a language model, and saves it in `folder`.

    A run that was stopped goes on from its last checkpoint when it is called again, and ends with
    the weights of an unbroken run on the same machine.

    Args:
        target: It stays frozen. None trains a language model on the text alone.
        texts: From `read` or `sample`, or token ids. The last 5% of the rows are held out.
        folder: A local one, or a URL such as "gs://bucket/run".
        learning_rate: AdamW's peak, between a short warm-up and a cosine decay.
        loss: As in `train_step`.
        save_every: The steps between checkpoints, at each of which it is scored.
        mesh: Each batch is spread over its data axis. By default it is the target's.
    """
    settings = checked_settings(steps, batch_size, learning_rate, seed, save_every)
    on = placement_for(mesh, target, settings["batch_size"])
    loss = loss_for(loss, has_target=target is not None)
    run = _Run(settings, loss, target, on, save_every, progress)
    folder = storage.absolute(folder)
    with on.entered():
        scores = run.complete(drafter, texts, folder)
    saved = load(folder, mesh=on.mesh, replicate=True, progress=False)
    return Trained(drafter=saved, scores=scores)


@dataclasses.dataclass(frozen=True)
class _Run:
    settings: Mapping[str, Any]  # from `checked_settings`
    loss: Loss
    target: Model | None
    on: Placement
    save_every: int
    progress: bool

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return _optimizer(self.settings["learning_rate"], self.settings["steps"])

    def complete(self, drafter: Trainee, given: Any, path: str | os.PathLike[str]) -> list[Score]:
        """Does whatever the folder still lacks."""
        state = init(drafter, self.optimizer, jax.random.key(self.settings["seed"]))
        trainees.require_storable(drafter)
        trainees.require_fit(drafter, self.target)
        texts = _checked(given, [m for m in (drafter, self.target) if isinstance(m, Model)])
        own, held_out = texts.split()
        made_for = None if self.target is None else _provenance(self.target)
        record = {
            **self.settings,
            "loss": describe(self.loss),
            "length": texts.tokens.shape[1],
            **trainees.shape(state.drafter),
            "target_digest": made_for and text_digest({**made_for, "name": None}),
            "start_digest": tree_digest(state.drafter.params),
            "text_digest": tree_digest(texts),
        }
        folder = run_folder.claim(path)
        run_folder.require_same(folder, record, trainees.tokenizer(drafter, self.target))
        if history := run_folder.final_scores(folder):
            say(f"{folder} is finished already", show=self.progress)
            return [Score(**each) for each in history]
        run_folder.record(folder, record)
        state, scores = self._fit(state, own, held_out, folder)
        save = functools.partial(trainees.save, folder, state.drafter, {"trained_for": made_for})
        if storage.is_url(folder):  # a file that is replaced there fails those who are reading it
            on_first_host(save)
        else:  # on a network disk, a host may be slow to see the files of another
            save()
        run_folder.record(folder, record, list(map(vars, scores)))
        return scores

    def _fit(
        self, state: TrainState, own: Texts, held_out: Texts, folder: Path
    ) -> tuple[TrainState, list[Score]]:
        """The steps from the folder's last checkpoint, or else from `state`."""
        steps, size, seed = (self.settings[name] for name in ("steps", "batch_size", "seed"))
        target, loss, on = self.target, self.loss, self.on

        def spread(batch: Texts) -> Texts:
            return on.put(batch, on.rows(size))

        def with_states(batch: Texts) -> Texts:
            return spread(annotate(state.drafter, target, spread(batch)))

        batches = _Batches(own, size, steps, seed, with_states)
        tests = [with_states(some) for some in _cut(held_out, size)[:_HELD_OUT_BATCHES]]
        state, history = run_folder.restore(folder, state) or (state, [])
        state = on.put(state)
        scores = [Score(**each) for each in history] or [_score(state, target, tests, loss)]
        say(f"resuming after {scores[-1]}" if history else str(scores[-1]), show=self.progress)
        with bar("training", steps, show=self.progress) as advance:
            for step in range(int(state.step) + 1, steps + 1):
                batch = spread(batches[step - 1])
                state, metrics = on.put(
                    train_step(state, target, batch, optimizer=self.optimizer, loss=loss)
                )
                if not math.isfinite(metrics.loss):
                    raise FloatingPointError(
                        f"the loss is {metrics.loss} at step {step}; try a lower learning rate"
                    )
                advance(step, f"loss {metrics.loss:.3f}")
                if step % self.save_every == 0 or step == steps:
                    scores.append(_score(state, target, tests, loss))
                    run_folder.save(folder, step, state, list(map(vars, scores)))
                    say(str(scores[-1]), show=self.progress)
        return state, scores


def placement_for(mesh: Mesh | None, target: Model | None, batch_size: int) -> Placement:
    own = None if target is None else checked_target(target).backend.placement.mesh
    on = Placement.on(own if mesh is None else mesh)
    if target is not None and on.mesh != own:
        raise ValueError("the target is not on this mesh: load it with the same mesh=")
    if batch_size % on.replicas:
        raise ValueError(
            f"batch_size must be a multiple of the mesh's {on.replicas} replicas, not {batch_size}"
        )
    return on


def checked_settings(
    steps: int, batch_size: int, learning_rate: float, seed: int, save_every: int
) -> dict[str, Any]:
    """Those that have a say in the weights."""
    integer("save_every", save_every, minimum=1)
    return {
        "steps": integer("steps", steps, minimum=1, maximum=2**31 - 1),
        "batch_size": integer("batch_size", batch_size, minimum=1, maximum=2**20),
        "learning_rate": real("learning_rate", learning_rate, minimum=1e-12, maximum=10),
        "seed": integer("seed", seed, maximum=2**32 - 1),
    }


class _Batches:
    """The rows are dealt into batches once. Each epoch takes those in an order of its own."""

    def __init__(
        self, texts: Texts, size: int, steps: int, seed: int, prepare: Callable[[Texts], Texts]
    ) -> None:
        self._texts, self._seed, self._prepare = texts, seed, prepare
        rows = np.random.default_rng(seed).permutation(len(texts))
        self._rows = np.resize(rows, (math.ceil(len(rows) / size), size))
        self._kept: dict[int, Texts] = {}
        self._room = _KEPT_BYTES if steps > len(self._rows) else 0

    def __getitem__(self, step: int) -> Texts:
        epoch, place = divmod(step, count := len(self._rows))
        index = int(np.random.default_rng([self._seed, epoch]).permutation(count)[place])
        if index in self._kept:
            return self._kept[index]
        batch = self._prepare(self._texts[self._rows[index]])
        if (len(self._kept) + 1) * weight_bytes(batch) <= self._room:
            self._kept[index] = to_host(batch)
        return batch


@functools.lru_cache(maxsize=16)  # the same optimizer again compiles nothing
def _optimizer(peak: float, steps: int) -> optax.GradientTransformation:
    warm_up = steps // 20
    rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, warm_up, steps, peak / 20)

    def is_matrix(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim == 3, params)

    adamw = optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=is_matrix)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def _provenance(target: Model) -> dict[str, Any]:
    """Of a folder only the last part of its path, since the result may be published."""
    name = target.card.name
    if storage.is_url(name) or Path(name).expanduser().is_dir():
        name = Path(name).resolve().name
    return {"name": name, **vars(identify(target)), "dtype": target.card.dtype}


def _checked(given: Any, models: Sequence[Model]) -> Texts:
    texts = to_host(Texts.of(given)).replace(states=None, stamp=None)
    for card in (model.card for model in models):
        checked_length(texts.tokens.shape[1], card)
        if len(texts) and not 0 <= texts.tokens.min() <= texts.tokens.max() < card.vocab_size:
            raise ValueError(f"the texts have an id outside the vocabulary of {card.name!r}")
    return texts


def _cut(texts: Texts, size: int) -> list[Texts]:
    """Batches of one size. The rows that fill the last one count for nothing."""
    rows = np.arange(math.ceil(len(texts) / size) * size)
    filled = texts[rows % len(texts)]
    filled = filled.replace(length=filled.length * (rows < len(texts)))
    return [filled[some] for some in rows.reshape(-1, size)]


def _score(state: TrainState, target: Model | None, tests: Sequence[Texts], loss: Loss) -> Score:
    each = to_host([evaluate(state.drafter, target, some, loss=loss) for some in tests])
    counts = np.array([metrics.count for metrics in each])
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    return Score(
        step=int(state.step),
        loss=float(shares[:, 0] @ [metrics.loss for metrics in each]),
        acceptance=(shares * [metrics.acceptance for metrics in each]).sum(axis=0).tolist(),
        agreement=(shares * [metrics.agreement for metrics in each]).sum(axis=0).tolist(),
    )
