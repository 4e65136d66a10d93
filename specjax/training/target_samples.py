"""The target's own samples as training texts."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from specjax.decoder.decoder import checked_target
from specjax.generation.api import generate
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.prompts import Prompt, encode_all
from specjax.support.console import bar
from specjax.support.validation import integer
from specjax.training import run_folder
from specjax.training.texts import DEFAULT_LENGTH, Texts, checked_length
from specjax_models import Model, storage
from specjax_models.contract.digests import identify, text_digest

_LOT, _ROWS = 128, 16  # the samples in one file, and those in flight


def sample(
    target: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    length: int = DEFAULT_LENGTH,
    n: int = 1,
    temperature: float = 1.0,
    seed: int = 0,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    folder: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Texts:
    """The target's `n` continuations of each prompt, up to `length` tokens with the prompt.

    The prompts are shuffled by `seed`, and a prompt's samples stay together. Prompts that leave no
    room are skipped with a warning. Given the `folder` of a run, the samples are kept there, and a
    second call reads whatever the first one finished.
    """
    card, n = checked_target(target).card, integer("n", n, minimum=1)
    length, seed = checked_length(length, card), integer("seed", seed, maximum=2**32 - 1)
    encoded = encode_all(card, prompts, chat=ChatOptions(chat, chat_template_kwargs, tools))
    fitting = [tokens for tokens in encoded if len(tokens) < length]
    if not fitting:
        raise ValueError(f"no prompt is shorter than the {length} tokens of a row")
    if skipped := len(encoded) - len(fitting):
        message = f"{skipped} of {len(encoded)} prompts fill a row of {length}, and are skipped"
        warnings.warn(message, stacklevel=2)
    fitting = [fitting[i] for i in np.random.default_rng(seed).permutation(len(fitting))]
    store = None if folder is None else run_folder.claim(folder) / run_folder.SAMPLES
    source, size = vars(identify(target)), max(1, _LOT // n)

    def lot(first: int) -> Texts:
        some = fitting[first : first + size]
        seeds = [seed * 2**32 + first + i for i in range(len(some))]
        name = text_digest([source, card.dtype, some, seeds, n, temperature, length])
        path = None if store is None else store / f"{name}.safetensors"
        if path and (found := _stored(path)):
            return found
        budgets = [length - len(tokens) for tokens in some]
        options = {"temperature": temperature, "n": n, "batch_size": _ROWS, "progress": False}
        results = generate(target, some, max_new_tokens=budgets, seed=seeds, **options)  # type: ignore[arg-type]
        texts = Texts.padded(((some[i // n], r.tokens) for i, r in enumerate(results)), length)
        if path:
            arrays = {name: x for name, x in vars(texts).items() if x is not None}
            storage.write(path.parent, {path.name: safetensors.numpy.save(arrays)})
        return texts

    lots = []
    with bar("sampling", n * len(fitting), show=progress) as advance:
        for first in range(0, len(fitting), size):
            lots.append(lot(first))
            advance(sum(map(len, lots)), "")
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *lots)


def _stored(path: Path) -> Texts | None:
    """What is missing or damaged is sampled again."""
    try:
        return Texts(**safetensors.numpy.load(storage.read(path)))  # type: ignore[arg-type]
    except (FileNotFoundError, TypeError, safetensors.SafetensorError):
        return None
