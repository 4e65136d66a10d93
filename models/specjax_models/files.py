"""The files of a checkpoint, in a local folder or on the Hugging Face Hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

# Everything that is read apart from the weights.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or of a kind that is not supported."""


class Files:
    """A checkpoint's folder. From the hub, the weights are downloaded only when asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        name = os.fspath(source)
        self._folder = Path(os.path.expanduser(name))
        self._hub_id = None
        if name and self._folder.is_dir():
            if revision is not None:
                raise CheckpointError("a revision applies to a hub id, not to a folder")
        elif self._folder.is_file():
            raise CheckpointError("this is a file; give the folder that holds config.json")
        elif isinstance(source, os.PathLike) or name.startswith((".", "/", "~")):
            raise CheckpointError("no such folder")
        else:
            with _hub_errors():
                snapshot = hub.snapshot_download(
                    name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=_NoBar
                )
            self._hub_id, self._folder = name, Path(snapshot)

    @property
    def folder(self) -> Path:
        """The local folder that holds the small files, such as the config and the tokenizer's."""
        return self._folder

    def has(self, filename: str) -> bool:
        """Whether the file is on disk already."""
        return (self._folder / filename).is_file()

    def weights(self, filename: str) -> Path:
        if Path(filename).name != filename:
            raise CheckpointError(f"the weights file {filename!r} lies outside the checkpoint")
        if self._hub_id and not self.has(filename):
            with _hub_errors(filename):  # a snapshot's folder is named after its commit
                hub.hf_hub_download(self._hub_id, filename, revision=self._folder.name)
        if not self.has(filename):
            raise CheckpointError(f"{filename} is missing (only safetensors weights are read)")
        return self._folder / filename

    def text(self, filename: str, *, required: bool = False) -> str | None:
        if not self.has(filename):
            if required:
                raise CheckpointError(f"{filename} is missing")
            return None
        raw = (self._folder / filename).read_bytes()
        try:
            return raw.decode(json.detect_encoding(raw))
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{filename} is not UTF-8: {error}") from error

    def json(self, filename: str, *, required: bool = False) -> dict[str, Any]:
        """The object in a JSON file; an empty one if there is no such file."""
        text = self.text(filename, required=required)
        try:
            fields = {} if text is None else json.loads(text)
        except ValueError as error:
            raise CheckpointError(f"{filename} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise CheckpointError(f"{filename} does not hold a JSON object")
        return fields


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@contextlib.contextmanager
def _hub_errors(filename: str | None = None) -> Iterator[None]:
    """Turns the hub's long messages into one line."""
    try:
        yield
    except errors.HFValidationError as error:
        raise CheckpointError("no such folder, and not a valid hub id") from error
    except errors.GatedRepoError as error:
        raise CheckpointError("it is gated: accept its terms and run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError("the hub has no such revision of it") from error
    except (errors.HTTPError, errors.EntryNotFoundError, OSError, json.JSONDecodeError) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status not in (401, 403, 404):
            reason = str(cause).strip().partition("\n")[0]
            message = f"{filename or 'it'} is not on disk and could not be downloaded: {reason}"
        elif filename:
            message = f"the hub has no {filename} for it (only safetensors weights are read)"
        else:
            message = f"no such folder, public hub model or revision (HTTP {status})"
        raise CheckpointError(message) from error
