"""Writes real-small.json from transformers: `python -m tests.golden.make_real_small`.

It needs torch, transformers and 13 GiB of memory, and imports nothing of specjax.
"""

import torch
from transformers import AutoTokenizer

from tests.golden import make

# Without this system message, SmolLM3's template writes today's date into the prompt.
CHAT = [
    {"role": "system", "content": "Answer in one line. /no_think /system_override"},
    {"role": "user", "content": "Why is the sky blue?"},
]
TEXTS = make.REAL_PROMPTS["openai-community/gpt2"]
CASES = {  # the prompts, and the most new tokens
    "EleutherAI/pythia-70m": (TEXTS, 48),
    "HuggingFaceTB/SmolLM3-3B": ([CHAT, *TEXTS[2:]], 20),
}


def cases(name, prompts, count):
    model, tokenizer = make.load(name), AutoTokenizer.from_pretrained(name)
    for prompt in prompts:
        ids = tokenizer(prompt).input_ids if prompt in TEXTS else make.encode(tokenizer, prompt)
        output = model.generate(
            torch.tensor([ids]), max_new_tokens=count, do_sample=False, use_cache=True
        )
        tokens = output[0, len(ids) :].tolist()
        text = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        yield {"prompt": prompt, "ids": ids, "tokens": tokens, "text": text}


if __name__ == "__main__":
    with torch.no_grad():
        make.save("real-small", {name: list(cases(name, *case)) for name, case in CASES.items()})
