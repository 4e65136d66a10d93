"""This module defines `load`, which reads models and learned drafters alike."""

import os
from typing import Any

from jax.sharding import Mesh

from specjax.drafters.learned import checkpoint
from specjax.drafters.learned.base import Learned
from specjax_models.checkpoints.loading import Checkpoint, Options, errors_naming, refuse_adapter
from specjax_models.files import Files


def load(
    source: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    backend: str = "auto",
    mesh: Mesh | None = None,
    replicate: bool = False,
    revision: str | None = None,
    progress: bool = True,
) -> Any:
    """Loads a `Model` with its tokenizer, chat template and EOS ids, or a learned `Drafter`.

    A model may be a Llama, Qwen2, Qwen3, Mistral, Gemma 3, GPT-2 or T5. A drafter may come from
    `specjax train`, or be a published EAGLE, EAGLE-3, Medusa or DFlash.

    Args:
        source: A Hugging Face Hub id, or a folder or a bucket's URL with config.json, weights in
            safetensors and, for a model, a tokenizer. Nothing is unpickled, and no code of the
            checkpoint's runs.
        dtype: The weights' type, "bfloat16" or "float32". The default is the checkpoint's, with
            float16 widened to float32.
        quantize: "int8" stores matrices in 8 bits. That leaves the output untouched for a draft,
            and changes it for a target.
        backend: "auto" takes the fastest that works, and `model.backend.name` tells which. Any
            other, such as "native", "pallas" or "xla", runs or raises.
        mesh: With the axes "data" and "model". Weights and caches are sharded over "model", and
            rows over "data". Under `jax.distributed`, every process makes the same calls.
        replicate: Whether each device of the mesh gets the weights whole, as suits a small draft.
            A learned drafter always does.
        revision: A branch, tag or commit of a hub id.
        progress: Whether to show progress on standard error.

    Raises:
        CheckpointError: If the checkpoint is missing, damaged or not supported.
    """
    how = Options(dtype=dtype, quantize=quantize, backend=backend, mesh=mesh, replicate=replicate)
    found = find(source, revision, how)
    return found if isinstance(found, Learned) else found.load(how, progress=progress)


def find(
    source: str | os.PathLike[str], revision: str | None, how: Options
) -> Checkpoint | Learned:
    """Returns a learned drafter already loaded, or a model's checkpoint with its weights unread."""
    with errors_naming(os.fspath(source)):
        refuse_adapter(files := Files(source, revision))
        if reader := checkpoint.reader_for(files):
            return checkpoint.load(files, reader, how)
    return Checkpoint(source, files=files)
