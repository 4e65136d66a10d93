"""Writes what transformers gives under each setting: `python -m tests.golden.make_settings`.

Needs torch and transformers, and imports nothing of specjax.
"""

import tempfile
from pathlib import Path

import torch
import transformers

from tests import golden
from tests.golden.make import load, save
from tests.support import checkpoints

EOS = 39  # which the model gives early, left to itself
ALONE = {
    "repetition_penalty": 1.6,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 25,
    "presence_penalty": 0.9,
    "frequency_penalty": 0.7,
    "logit_bias": {"7": 3.0, "29": -100.0, "131": 2.0},
    "top_k": 3,
    "top_p": 0.4,
    "min_p": 0.3,
}
CASES = [{}, *({name: value} for name, value in ALONE.items()), ALONE]
TRUNCATIONS = [
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 100, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
]


class OpenAiPenalties(transformers.LogitsProcessor):
    """transformers has none of its own."""

    def __init__(self, start, presence, frequency):
        self.start, self.presence, self.frequency = start, presence, frequency

    def __call__(self, ids, scores):
        counts = torch.bincount(ids[0, self.start :], minlength=scores.shape[1])
        return scores - self.presence * (counts > 0) - self.frequency * counts


def run(model, prompt, case, **options):
    case = dict(case)
    penalties = OpenAiPenalties(
        len(prompt), case.pop("presence_penalty", 0), case.pop("frequency_penalty", 0)
    )
    if biases := case.pop("logit_bias", None):
        case["sequence_bias"] = [[[int(token)], bias] for token, bias in biases.items()]
    ids = torch.tensor([prompt])
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=[penalties],
        return_dict_in_generate=True,
        output_scores=True,
        **{"top_k": None} | case | options,
    )


def main(folder):
    model = load(checkpoints.write_chat(folder, checkpoints.CONFIGS["llama"]))
    prompts = golden.read("tiny")["prompts"]
    greedy = []
    for case in CASES:
        eos = EOS if "min_new_tokens" in case else None
        texts = (run(model, p, case, max_new_tokens=40, eos_token_id=eos) for p in prompts)
        tokens = [
            text.sequences[0, len(p) :].tolist() for text, p in zip(texts, prompts, strict=True)
        ]
        greedy.append({"settings": case | {"stop_token_ids": eos}, "tokens": tokens})
    laws = []
    for case in TRUNCATIONS:
        law = run(model, prompts[2], case, max_new_tokens=1, do_sample=True).scores[0][0].softmax(0)
        kept = law.nonzero()[:, 0].tolist()
        laws.append(
            {"settings": case, "law": {token: round(law[token].item(), 7) for token in kept}}
        )
    save("settings", {"greedy": greedy, "first token": laws})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch))
