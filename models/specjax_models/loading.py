"""From a hub id or a folder to a model: first its card, which is cheap, and then its weights."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator

import jax
import rich.console
import rich.progress

from specjax_models import backends, identity
from specjax_models.card import Card
from specjax_models.families import FAMILIES
from specjax_models.families.base import Config
from specjax_models.files import CheckpointError, Files
from specjax_models.tensors import Tensors
from specjax_models.tokenizer import Tokenizer
from specjax_models.transformer import Transformer
from specjax_models.weights import StoredWeights

DTYPES = ("bfloat16", "float32")
QUANTIZATIONS = ("int8",)


def load(
    source: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    backend: str = "auto",
    revision: str | None = None,
    progress: bool = True,
) -> Transformer:
    """Loads a Llama or GPT-2 checkpoint with its tokenizer, chat template and EOS ids.

    Args:
        source: A Hugging Face Hub id, or a folder with config.json, tokenizer.json and weights in
            safetensors. Nothing is unpickled, and no code of the checkpoint's is run.
        dtype: The weights' type, "bfloat16" or "float32". The default is the checkpoint's, with
            float16 widened to float32.
        quantize: "int8" stores matrices in 8 bits. That leaves the output untouched for a draft,
            and changes it for a target.
        backend: "auto" takes the fastest that works, and `model.backend.name` tells which. Any
            other, such as "native", "pallas" or "xla", runs or raises.
        revision: A branch, tag or commit of a hub id.
        progress: Whether to show progress on standard error.

    Raises:
        CheckpointError: If the checkpoint is missing, damaged or not supported.
    """
    _check_options(dtype, quantize, backend)
    return Checkpoint(source, revision).load(
        dtype=dtype, quantize=quantize, backend=backend, progress=progress
    )


class Checkpoint:
    """A checkpoint whose config and tokenizer have been read, and whose weights have not."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        name = os.fspath(source)
        with _naming(name):
            self._files = files = Files(source, revision)
            self._config = config = Config(files.json("config.json", required=True))
            kind = config.fields.get("model_type")
            if not isinstance(kind, str) or kind not in FAMILIES:
                supported = " and ".join(FAMILIES)
                raise CheckpointError(
                    f"unsupported architecture {kind!r}; {supported} are supported"
                )
            if config.table("quantization_config"):
                raise CheckpointError("checkpoints with a quantization_config are not supported")
            self._family = FAMILIES[kind]
            self._architecture = a = self._family.architecture(config)
            eos_ids = _eos_ids(files, config)
            self.card = Card(name, a.vocab_size, a.context_length, eos_ids, Tokenizer.read(files))

    def load(
        self, *, dtype: str | None, quantize: str | None, backend: str, progress: bool
    ) -> Transformer:
        chosen, a = backends.choose(backend), self._architecture
        with _naming(self.card.name):
            tensors = Tensors(self._files, self._family.prefix)
            with _progress_bar(self.card.name, tensors.total_bytes, progress) as advance:
                weights = StoredWeights(
                    tensors, self._family, a, chosen, dtype, quantize is not None, advance
                )
                model = Transformer(a, weights, card=self.card, backend=chosen)
        model.card = dataclasses.replace(
            self.card,
            revision=identity.checkpoint_revision(self._config.fields, weights.digests),
            dtype=weights.matrix_dtype,
            loaded=tuple(map(identity.array_digest, jax.tree.leaves(model))),
        )
        return model


def _check_options(dtype: str | None, quantize: str | None, backend: str) -> None:
    options = {
        "dtype": (dtype, (None, *DTYPES)),
        "quantize": (quantize, (None, *QUANTIZATIONS)),
        "backend": (backend, backends.NAMES),
    }
    for name, (value, allowed) in options.items():
        if value not in allowed:
            listed = ", ".join(filter(None, allowed))
            raise ValueError(f"unknown {name} {value!r}; choose from {listed}")


def _eos_ids(files: Files, config: Config) -> tuple[int, ...]:
    found = files.json("generation_config.json").get("eos_token_id")
    if found is None:
        found = config.fields.get("eos_token_id")
    ids = [] if found is None else found if isinstance(found, list) else [found]
    if not all(type(token) is int and abs(token) < 2**31 for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {found!r}")
    return tuple(ids)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"cannot load {name!r}: {error}") from error


@contextlib.contextmanager
def _progress_bar(name: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """A bar in a terminal or a notebook. A log gets one line, once reading has begun."""
    console = rich.console.Console(stderr=True)
    label = f"loading {name!r}"
    if not (show and (console.is_terminal or console.is_jupyter)):
        announce = functools.cache(
            lambda: print(f"{label} ({total / 1e6:,.0f} MB)", file=sys.stderr)
        )
        yield lambda _: announce() if show else None
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task(label, total=total))
