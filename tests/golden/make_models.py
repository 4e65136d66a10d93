"""Writes models/NAME.json from transformers: `python -m tests.golden.make_models [NAME ...]`.

The names are those of `tests.support.families.CONFIGS`, by default all that have no file yet. It
needs torch and transformers, and imports nothing of specjax.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import families

FOLDER = Path(__file__).with_name("models")
MARGIN = 5e-4  # a greedy token must lead by more than two back ends may differ


def layout_of(fields, folder):
    """Returns the shape of each tensor that transformers saves, and 1 if it starts as all ones."""
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    model_class(fields, "_from_config", "from_config")(config).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    return {name: [list(x.shape), int((x == 1).all())] for name, x in sorted(saved.items())}


def model_class(fields, method, auto_method):
    """Returns a constructor of the class in `architectures`, or else of the causal model."""
    if "architectures" in fields:
        return getattr(getattr(transformers, fields["architectures"][0]), method)
    return getattr(AutoModelForCausalLM, auto_method)


def logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def greedy(model, prompt):
    """Returns the greedy tokens, each from a pass over the whole text."""
    text = list(prompt)
    for _ in range(families.NEW_TOKENS):
        (best, second), (token, _) = logits(model, text)[-1].topk(2)
        assert best - second > MARGIN, "two tokens nearly tie: change a size in the config"
        text.append(int(token))
    return text[len(prompt) :]


def record(name, folder):
    fields = families.CONFIGS[name]
    layout = layout_of(fields, folder / "fresh")
    model, report = model_class(fields, "from_pretrained", "from_pretrained")(
        families.write(folder / "seeded", name, layout=layout),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    found = logits(model.eval(), families.TEXT)[:, :: families.STRIDE]
    tokens = [greedy(model, prompt) for prompt in families.PROMPTS]
    assert len({t for row in tokens for t in row}) > 12, "it repeats itself: see `adjusted`"
    return {
        "transformers": transformers.__version__,
        "tensors": layout,
        "saved": json.loads(model.config.to_json_string()),
        "logits": found.double().numpy().round(6).tolist(),
        "greedy": tokens,
    }


if __name__ == "__main__":
    missing = [name for name in families.CONFIGS if not (FOLDER / f"{name}.json").exists()]
    for name in sys.argv[1:] or missing:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            fields = record(name, Path(scratch)).items()
        lines = [f'"{key}": {json.dumps(value, separators=",:")}' for key, value in fields]
        (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
