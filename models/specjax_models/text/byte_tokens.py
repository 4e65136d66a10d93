"""A tokenizer that needs no training: one token for each byte."""

from specjax_models.text.sources import from_definition
from specjax_models.text.tokenizer import _BYTES as BYTES
from specjax_models.text.tokenizer import Tokenizer


def byte_tokenizer() -> Tokenizer:
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    step |= {"use_regex": False}
    model = {"type": "BPE", "vocab": BYTES, "merges": []}
    parts = {"model": model, "pre_tokenizer": step, "decoder": step, "added_tokens": []}
    return from_definition({"version": "1.0", **parts})
