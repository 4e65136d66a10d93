"""This module makes a one-layer Llama with a Llama 2 style tokenizer of single characters."""

import numpy as np

import specjax as sj
from tests.support.checkpoints import llama, write

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
PIECES = ["<unk>", "<s>", "</s>", SPACE, "\n", *map(chr, range(33, 127)), f"{SPACE}b"]
BOS, EOS, SPACED_B, NEXT = 1, 2, len(PIECES) - 1, len(PIECES)
CONFIG = llama(vocab_size=104, num_hidden_layers=1, max_position_embeddings=64, eos_token_id=EOS)
TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    + TURNS
    + "{% if add_generation_prompt %}>{% endif %}{% if enable_thinking is false %}!{% endif %}"
)


def definition(specials=(), normalized=False):
    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    flags |= {"normalized": normalized, "special": True}
    added = [*enumerate(PIECES[:3]), *enumerate(specials, NEXT)]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    prepend = {"type": "Prepend", "prepend": SPACE}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, **flags} for i, text in added],
        "normalizer": {"type": "Sequence", "normalizers": [prepend, replace(" ", SPACE)]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, first],
            "pair": [first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [replace(SPACE, " "), {"type": "Fuse"}, strip]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {piece: index for index, piece in enumerate(PIECES)},
            "merges": [[SPACE, "b"]],
        },
    }


def checkpoint(folder, settings=(), *, specials=(), normalized=False, config=CONFIG, **files):
    """Writes the checkpoint and returns its folder.

    `settings` go into tokenizer_config.json, and `files` are further JSON files by their stem.
    """
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = definition(specials, normalized)
    return write(
        folder, config, tokenizer=tokenizer, tokenizer_config=named | dict(settings), **files
    )


def load(*arguments, **options):
    return sj.load(checkpoint(*arguments, **options), progress=False)


def spelled(tokens):
    """Returns the tokens' strings joined together, without the spaces."""
    return "".join(PIECES[token] for token in np.asarray(tokens)).replace(SPACE, "")
