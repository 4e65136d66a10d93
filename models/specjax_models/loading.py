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
from specjax_models.encoder_decoder import EncoderDecoder
from specjax_models.export import DRAFTER_TYPE, require_format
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
) -> Transformer | EncoderDecoder:
    """Loads a model. `specjax.load` describes the arguments."""
    check_options(dtype, quantize, backend)
    return Checkpoint(source, revision).load(
        dtype=dtype, quantize=quantize, backend=backend, progress=progress
    )


class Checkpoint:
    """A checkpoint whose config and tokenizer have been read, and whose weights have not."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        *,
        files: Files | None = None,
    ) -> None:
        name = os.fspath(source)
        with naming(name):
            self._files = files = files or Files(source, revision)
            self._fields = fields = files.json("config.json", required=True)
            require_format(fields)
            if fields.get("model_type") == DRAFTER_TYPE:
                raise CheckpointError("it is a drafter, and can only be a draft")
            kind = fields.get("model_type")
            if not isinstance(kind, str) or kind not in FAMILIES:
                supported = ", ".join(FAMILIES)
                raise CheckpointError(
                    f"unsupported architecture {kind!r}; {supported} are supported"
                )
            self._family = FAMILIES[kind]
            config = Config({**self._family.defaults, **fields})
            config.refuse("quantization_config", "per_layer_config")
            config.choice("is_causal", True, [True])
            self._architecture = a = self._family.architecture(config)
            # Later sources win, and a null defers to the earlier ones.
            sources = (config.table("text_config"), fields, files.json("generation_config.json"))
            given = {k: v for source in sources for k, v in source.items() if v is not None}
            ids = Config({**config.fields, **given})
            start_id = _start_id(ids, a.vocab_size) if a.encoder else None
            facts = (a.vocab_size, a.context_length, _eos_ids(ids), Tokenizer.read(files), start_id)
            self.card = Card(name, *facts, a.layers, None if a.encoder else a.width, config=fields)

    def load(
        self, *, dtype: str | None, quantize: str | None, backend: str, progress: bool
    ) -> Transformer | EncoderDecoder:
        chosen, a = backends.choose(backend), self._architecture
        with naming(self.card.name):
            tensors = Tensors(self._files, self._family.prefixes)
            with _progress_bar(self.card.name, tensors.total_bytes, progress) as advance:
                weights = StoredWeights(
                    tensors, self._family, a, chosen, dtype, quantize is not None, advance
                )
                build = EncoderDecoder if a.encoder else Transformer
                model = build(a, weights, card=self.card, backend=chosen)
        model.card = dataclasses.replace(
            self.card,
            revision=identity.checkpoint_revision(self._fields, weights.digests),
            dtype=weights.matrix_dtype,
            loaded=tuple(map(identity.array_digest, jax.tree.leaves(model))),
        )
        return model


def check_options(dtype: str | None, quantize: str | None, backend: str) -> None:
    options = {
        "dtype": (dtype, (None, *DTYPES)),
        "quantize": (quantize, (None, *QUANTIZATIONS)),
        "backend": (backend, backends.NAMES),
    }
    for name, (value, allowed) in options.items():
        if value not in allowed:
            listed = ", ".join(filter(None, allowed))
            raise ValueError(f"unknown {name} {value!r}; choose from {listed}")


def _start_id(config: Config, vocab_size: int) -> int:
    """T5 starts from its padding token, where a checkpoint does not say."""
    keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    key = next((key for key in keys if config.fields.get(key) is not None), keys[0])
    if (token := config.index(key)) >= vocab_size:
        raise CheckpointError(f"{key} = {token} is outside the vocabulary of {vocab_size}")
    return token


def _eos_ids(config: Config) -> tuple[int, ...]:
    found = config.fields.get("eos_token_id")
    ids = [] if found is None else found if isinstance(found, list) else [found]
    if not all(type(token) is int and abs(token) < 2**31 for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {found!r}")
    return tuple(ids)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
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
