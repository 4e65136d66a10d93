"""A tokenizer of 16 pieces in the style of SentencePiece, with byte tokens for one emoji."""

from specjax_models import Card
from specjax_models.text.sources import from_definition

FACE = "\N{SLIGHTLY SMILING FACE}"
PIECES = ["a", "b", "END", "E", "N", "D", "EN", "\N{LOWER ONE EIGHTH BLOCK}ab", "y", "z"]
PIECES += [f"<0x{byte:X}>" for byte in FACE.encode()] + ["<pad>", "</s>"]
PAD, EOS = 14, 15


def sentence_piece():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    steps = [
        {"type": "Replace", "pattern": {"String": "\N{LOWER ONE EIGHTH BLOCK}"}, "content": " "},
        *({"type": name} for name in ("ByteFallback", "Fuse")),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return from_definition(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": PIECES[i], "special": True, **flags} for i in (PAD, EOS)
            ],
            "decoder": {"type": "Sequence", "decoders": steps},
            "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(PIECES)}, "merges": []},
        }
    )


CARD = Card("script", len(PIECES), 32, (EOS,), sentence_piece())
