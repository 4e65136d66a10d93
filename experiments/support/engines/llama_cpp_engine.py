"""This module runs llama.cpp's kernels, through its C interface, in a greedy speculative loop."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from support.engines import Output

CONTEXT = 4352
PRECISIONS = ("BF16", "Q8_0", "Q4_0")


@dataclasses.dataclass(frozen=True)
class LoopOptions:
    """`LoopOptions` say how the loop drafts, and which attention it uses.

    Attributes:
        draft: The draft model's precision, or None for no draft model.
        k: The most drafts in a round.
        threshold: Drafting stops after a token whose probability is under this.
        lookup: The length of the n-gram that prompt lookup tries before the draft model, or 0.
        flash_attention: Whether llama.cpp uses its flash attention.
    """

    draft: str | None = None
    k: int = 0
    threshold: float = 0.0
    lookup: int = 0
    flash_attention: bool = False

    def __str__(self) -> str:
        parts = {
            f"lookup of {self.lookup}": self.lookup,
            f"{self.draft} draft": self.draft,
            f"k = {self.k}" if self.k else "plain": True,
            f"threshold {self.threshold}": self.threshold,
            "flash attention": self.flash_attention,
        }
        return ", ".join(["llama.cpp", *(part for part, shown in parts.items() if shown)])


class Reader:
    """A `Reader` is a llama.cpp context, which reads the part of a text that it has not cached."""

    def __init__(self, model: Any, threads: int, flash_attention: bool) -> None:
        options = cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = cpp.llama_init_from_model(model, options)
        self._batch, self._size = cpp.llama_batch_init(CONTEXT, 0, 1), cpp.llama_model_size(model)
        self._vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(model))
        self._length = self.bytes_read = 0

    def keep(self, length: int) -> None:
        """Drops all but the first `length` tokens from the cache."""
        self._length = min(self._length, length)
        cpp.llama_memory_seq_rm(cpp.llama_get_memory(self._context), 0, self._length, -1)

    def logits(self, text: list[int], last: int) -> np.ndarray:
        """Reads the rest of `text`, and returns the logits after each of its `last` tokens."""
        batch = self._batch
        batch.n_tokens = len(text) - self._length
        for i, position in enumerate(range(self._length, len(text))):
            batch.token[i], batch.pos[i] = text[position], position
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = position >= len(text) - last
        if cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp could not read {len(text)} tokens")
        self._length, self.bytes_read = len(text), self.bytes_read + self._size
        return np.ctypeslib.as_array(cpp.llama_get_logits(self._context), (last, self._vocabulary))


class Engine:
    """An `Engine` holds llama.cpp's copies of two Llama models that transformers loaded."""

    def __init__(self, target: Any, draft: Any, threads: int) -> None:
        cpp._logger.set_verbose(False)
        cpp.llama_backend_init()
        self.features = cpp.llama_print_system_info().decode()
        self._eos = target.config.eos_token_id
        models = {name: load(draft, name) for name in PRECISIONS} | {"target": load(target, "BF16")}
        self._readers = {
            (name, flash): Reader(model, threads, flash)
            for name, model in models.items()
            for flash in (False, True)
        }

    def generate(self, setting: LoopOptions, prompt: list[int], budget: int) -> Output:
        """Returns the greedy answer to one prompt, up to its EOS or `budget` tokens."""
        before, tokens = self._bytes_read(), []
        for token in itertools.chain.from_iterable(self.rounds(setting, prompt, budget)):
            tokens.append(token)
            if token == self._eos:
                break
        return Output(tokens, self._bytes_read() - before)

    def rounds(self, setting: LoopOptions, prompt: list[int], budget: int) -> Iterator[list[int]]:
        """Yields each round's tokens. The first round's pass reads the prompt too."""
        target = self._readers["target", setting.flash_attention]
        draft = self._readers.get((setting.draft, setting.flash_attention))
        text, end, kept = list(prompt), len(prompt) + budget, 0
        while len(text) < end:
            for reader in filter(None, (target, draft)):
                reader.keep(kept)
            drafts = _propose(setting, draft, text, min(setting.k, end - len(text) - 1))
            chosen = target.logits(text + drafts, len(drafts) + 1).argmax(axis=1).tolist()
            accepted = next((i for i, x in enumerate(drafts) if x != chosen[i]), len(drafts))
            text += chosen[: accepted + 1]
            kept = len(text) - 1
            yield chosen[: accepted + 1]

    def _bytes_read(self) -> int:
        return sum(reader.bytes_read for reader in self._readers.values())


def _propose(setting: LoopOptions, draft: Reader | None, text: list[int], most: int) -> list[int]:
    """Returns up to `most` drafts, from lookup if it finds a match and else from the model."""
    # The lookup falls back to shorter matches, which must not displace a draft model.
    if setting.lookup and most and (not draft or _recurs(text, setting.lookup)):
        lookup = LlamaPromptLookupDecoding(setting.lookup, most)
        if found := lookup(np.array(text, np.intc)).tolist():
            return found
    drafts: list[int] = []
    while draft and len(drafts) < most:
        (logits,) = draft.logits(text + drafts, 1)
        drafts.append(int(logits.argmax()))
        if setting.threshold and setting.threshold * np.exp(logits - logits.max()).sum() > 1:
            break
    return drafts


def _recurs(text: list[int], size: int) -> bool:
    """Returns whether the text's last `size` tokens also occur earlier in it."""
    windows = np.lib.stride_tricks.sliding_window_view(text, size)
    return bool((windows[:-1] == windows[-1]).all(axis=1).any())


def load(model: Any, precision: str) -> Any:
    """Converts a model and loads it into memory, so that none of it is paged out between runs."""
    options = cpp.llama_model_default_params()
    options.load_mode = cpp.LLAMA_LOAD_MODE_NONE
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, gguf.GGMLQuantizationType[precision], path := Path(folder) / "model.gguf")
        if loaded := cpp.llama_model_load_from_file(bytes(path), options):
            return loaded
    raise RuntimeError(f"llama.cpp could not load {model.name_or_path}")


def write_gguf(model: Any, precision: gguf.GGMLQuantizationType, path: Path) -> None:
    """Writes a model as a GGUF file, with no tokenizer since the engine gets token ids."""
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError(f"{model.name_or_path} is no Llama with plain rotary positions")
    for field, value in {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }.items():
        getattr(file, f"add_{field}")(value)

    kinds = gguf.GGMLQuantizationType
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # llama.cpp rotates neighbouring dimensions, where transformers pairs i with i + dim / 2.
    paired = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight[np.arange(len(weight)).reshape(-1, config.head_dim)[:, paired].ravel()]
        kind = precision if weight.ndim == 2 else kinds.F32
        if kind == kinds.Q4_0 and len(weight) == config.vocab_size:
            kind = kinds.Q8_0  # as llama.cpp's own quantizer spares the head
        stored = f"{names[name.removesuffix('.weight')]}.weight"
        file.add_tensor(stored, gguf.quantize(weight, kind), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
