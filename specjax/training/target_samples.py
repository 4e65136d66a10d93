"""This module samples training texts from the target itself."""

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

_SAMPLES_PER_FILE, _BATCH_SIZE = 128, 16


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
    """Returns the target's continuations of the prompts, as texts to train on.

    The prompts are shuffled, and the samples of one prompt stay together. A prompt that leaves no
    room for a continuation is skipped with a warning.

    Args:
        target: The model to sample from.
        prompts: As in `generate`.
        length: The most tokens in a row, with the prompt included.
        n: The number of samples of each prompt.
        temperature: The temperature to sample at.
        seed: The seed of the shuffle and of the samples.
        chat: As in `generate`.
        chat_template_kwargs: As in `generate`.
        tools: As in `generate`.
        folder: The folder of a training run. The samples are kept there, and a second call reads
            whatever the first one finished.
        progress: Whether to show progress on standard error.
    """
    card, n = checked_target(target).card, integer("n", n, minimum=1)
    length, seed = checked_length(length, card), integer("seed", seed, maximum=2**32 - 1)
    encoded = encode_all(card, prompts, chat=ChatOptions(chat, chat_template_kwargs, tools))
    fitting = [tokens for tokens in encoded if len(tokens) < length]
    if not fitting:
        raise ValueError(f"no prompt is shorter than the {length} tokens of a row")
    if skipped := len(encoded) - len(fitting):
        warnings.warn(
            f"{skipped} of {len(encoded)} prompts fill a row of {length}, and are skipped",
            stacklevel=2,
        )
    fitting = [fitting[i] for i in np.random.default_rng(seed).permutation(len(fitting))]
    store = None if folder is None else run_folder.claim(folder) / run_folder.SAMPLES
    source, size = vars(identify(target)), max(1, _SAMPLES_PER_FILE // n)

    def sample_chunk(first: int) -> Texts:
        """Returns the samples of `size` prompts from `first` on, from their file if it exists."""
        some = fitting[first : first + size]
        seeds = [seed * 2**32 + first + i for i in range(len(some))]
        name = text_digest([source, card.dtype, some, seeds, n, temperature, length])
        path = None if store is None else store / f"{name}.safetensors"
        if path and (found := _read_samples(path)):
            return found
        budgets = [length - len(tokens) for tokens in some]
        options = {"temperature": temperature, "n": n, "batch_size": _BATCH_SIZE, "progress": False}
        results = generate(target, some, max_new_tokens=budgets, seed=seeds, **options)  # type: ignore[arg-type]
        texts = Texts.padded(((some[i // n], r.tokens) for i, r in enumerate(results)), length)
        if path:
            arrays = {name: x for name, x in vars(texts).items() if x is not None}
            storage.write(path.parent, {path.name: safetensors.numpy.save(arrays)})
        return texts

    chunks = []
    with bar("sampling", n * len(fitting), show=progress) as advance:
        for first in range(0, len(fitting), size):
            chunks.append(sample_chunk(first))
            advance(sum(map(len, chunks)), "")
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *chunks)


def _read_samples(path: Path) -> Texts | None:
    """Returns the samples in a file, or None if it is missing or damaged."""
    try:
        return Texts(**safetensors.numpy.load(storage.read(path)))  # type: ignore[arg-type]
    except (FileNotFoundError, TypeError, safetensors.SafetensorError):
        return None
