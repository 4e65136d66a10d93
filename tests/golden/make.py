"""Writes the golden files from transformers: `python -m tests.golden.make`.

Needs torch and transformers, and imports nothing of specjax.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import checkpoints

CONVERSATION = [
    {"role": "system", "content": "Answer in one line."},
    {"role": "user", "content": " Name a fruit. "},
    {"role": "assistant", "content": "A pear \N{PEAR}"},
    {"role": "user", "content": "¿Y otra más?"},
]
REAL_PROMPTS = {
    "HuggingFaceTB/SmolLM2-360M-Instruct": [
        "Hi",
        "Why is the sky blue?",
        "Write a Python function that takes a list of integers and returns the second largest "
        "distinct value, or None if there is no such value. It should go through the list only "
        "once, and it should not sort it or change it in any way.",
        CONVERSATION,
    ],
    "openai-community/gpt2": [
        "Hello",
        "The three primary colours are",
        "def fibonacci(n):\n    if n < 2:\n        return n\n",
        "The lighthouse keeper climbed the stairs at dusk, as he had done every evening for "
        "thirty years. He trimmed the wick, polished the lens, wound the clockwork and wrote the "
        "weather in the log. But on this night, when he looked out over the water toward the "
        "rocks, he saw something that he had never seen before. It was",
    ],
}


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def encode(tokenizer, prompt):
    if isinstance(prompt, str) and not tokenizer.chat_template:
        return tokenizer(prompt)["input_ids"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def joint_law(model, prompt, length, temperature):
    """The probability of every continuation, in lexicographic order."""
    endings = torch.tensor(list(itertools.product(range(model.config.vocab_size), repeat=length)))
    texts = torch.cat([torch.tensor(prompt).expand(len(endings), -1), endings], dim=1)
    logits = model(texts).logits[:, len(prompt) - 1 : -1].double() / temperature
    law = logits.log_softmax(-1).gather(-1, endings[..., None]).sum((1, 2)).exp()
    return {"prompt": prompt, "length": length, "temperature": temperature, "law": law.tolist()}


def tiny(folder):
    rng = np.random.RandomState(0)
    text = rng.randint(258, size=70).tolist()
    prompts = [rng.randint(258, size=size).tolist() for size in (1, 5, 17, 70)]
    golden = {"text": text, "prompts": prompts, "logits": {}, "greedy": {}}
    for name, config in checkpoints.CONFIGS.items():
        if name in checkpoints.FAMILIES:  # those are for make_families.py
            continue
        model = load(checkpoints.write_chat(folder / name, config))
        if name == "three-tokens":
            golden["joint"] = joint_law(model, [0, 2], length=4, temperature=1.5)
            continue
        logits = model(torch.tensor([text])).logits[0, ::23, ::16]
        golden["logits"][name] = logits.double().numpy().round(6).tolist()
        if name in ("llama", "gpt2"):
            golden["greedy"][name] = [greedy(model, prompt, 40) for prompt in prompts]
    golden["long greedy"] = greedy(load(folder / "llama"), prompts[3], 530)
    tokenizer = AutoTokenizer.from_pretrained(folder / "llama")
    golden["chat"] = {"messages": CONVERSATION, "ids": encode(tokenizer, CONVERSATION)}
    return golden


def real():
    golden = {}
    for name, prompts in REAL_PROMPTS.items():
        model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
        golden[name] = []
        for prompt in prompts:
            tokens = greedy(model, ids := encode(tokenizer, prompt), 48)
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            golden[name].append({"prompt": prompt, "ids": ids, "tokens": tokens, "text": text})
    return golden


def save(name, golden):
    fields = {"transformers": transformers.__version__, **golden}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    Path(__file__).with_name(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        save("tiny", tiny(Path(scratch)))
        save("real", real())
