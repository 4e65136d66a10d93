"""Writes families.json and real-t5.json from transformers: `python -m tests.golden.make_families`.

Needs torch and transformers, and imports nothing of specjax.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.t5.modeling_t5 import T5Attention

from tests.golden import make
from tests.support import checkpoints

SOURCE = 67  # tokens of the text go to an encoder: more than one chunk
BUCKETS = [(32, 128), (64, 256), (8, 20), (7, 9)]
PASSAGE = (
    "The harbour town had relied on its ferry for a century. When the bridge opened last spring, "
    "traffic on the ferry fell by four fifths within a month, and the company that ran it said it "
    "would stop sailing in the autumn. Shopkeepers near the old landing complained that visitors "
    "now drove straight past them. The council has since voted to buy one of the boats and to run "
    "it on summer weekends, as a pleasure trip around the bay. Tickets will cost five pounds, and "
    "children will travel free. The mayor said that she hoped the trips would bring people back to "
    "the waterfront, though she admitted that they were unlikely to make a profit. The second boat "
    "has been sold to an island in the north, where it will carry sheep, post and schoolchildren."
)
REAL_PROMPTS = [
    "Hi",
    "translate English to German: The house is wonderful, and the garden behind it is even better.",
    f"summarize: {PASSAGE}",
    f"translate English to French: {PASSAGE}",
]
AWKWARD_TEXTS = [
    "",
    " two  spaces,\ta tab\nand a line ",
    "The <extra_id_0> walks in <extra_id_1> park</s>",
    "ﬁne café №5 \N{PEAR} 日本語 {x}",
]


def load(source):
    if not AutoConfig.from_pretrained(source).is_encoder_decoder:
        return make.load(source)
    return AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32).eval()


def greedy(model, prompt, count):
    if not model.config.is_encoder_decoder:
        return make.greedy(model, prompt, count)
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, 1:].tolist()


def logits(model, text):
    source = torch.tensor([text[:SOURCE]])
    ids = torch.tensor([text])
    found = model(source, decoder_input_ids=ids) if model.config.is_encoder_decoder else model(ids)
    return found.logits[0, ::23, ::16].double().numpy().round(6).tolist()


def as_saved(config):
    fields = json.loads(config.to_json_string())
    return {key: value for key, value in fields.items() if key != "vision_config"}


def bucket_table(count, distance):
    offsets, bucket = torch.arange(-300, 301), T5Attention._relative_position_bucket
    tables = (bucket(offsets, both, count, distance).tolist() for both in (True, False))
    return {
        "buckets": count,
        "max_distance": distance,
        "encoder": next(tables),
        "decoder": next(tables),
    }


def tiny(folder):
    rng = np.random.RandomState(1)
    text = rng.randint(258, size=70).tolist()
    prompts = [rng.randint(258, size=size).tolist() for size in (1, 3, 17, 70)]
    golden = {"text": text, "source": SOURCE, "prompts": prompts}
    golden |= {"logits": {}, "greedy": {}, "saved": {}}
    for name, config in checkpoints.FAMILIES.items():
        model = load(checkpoints.write(folder / name, config))
        golden["logits"][name] = logits(model, text)
        golden["greedy"][name] = [greedy(model, prompt, 24) for prompt in prompts]
        golden["saved"][name] = as_saved(model.config)
    golden["long greedy"] = greedy(load(folder / "flan-t5"), prompts[3], 200)
    kinds = [
        "llama",
        "gpt2",
        "mistral",
        "ministral",
        "qwen2",
        "qwen3",
        "gemma3_text",
        "gemma3",
        "t5",
    ]
    golden["defaults"] = {kind: as_saved(AutoConfig.for_model(kind)) for kind in kinds}
    golden["buckets"] = [bucket_table(*sizes) for sizes in BUCKETS]
    return golden


def real():
    golden = {}
    for name in ("google/flan-t5-base", "google-t5/t5-small"):
        model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
        golden[name] = []
        for prompt in REAL_PROMPTS:
            tokens = greedy(model, ids := tokenizer(prompt)["input_ids"], 150)
            text = tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            golden[name].append({"prompt": prompt, "ids": ids, "tokens": tokens, "text": text})
    golden["encoded"] = {text: tokenizer(text)["input_ids"] for text in AWKWARD_TEXTS}
    return golden


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        make.save("families", tiny(Path(scratch)))
        make.save("real-t5", real())
