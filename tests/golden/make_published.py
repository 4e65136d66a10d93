"""Writes quantized.json, adapters.json and adapters/: `python -m tests.golden.make_published`.

It needs torch, transformers and peft, and imports nothing of specjax. A case that the files have
already is left as it is.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import checkpoints, published

HERE = Path(__file__).parent
EMBEDDINGS = ["embed_tokens", "lm_head"]
# Each has its base, and the arguments of `LoraConfig`.
ADAPTERS = {
    "usual": ("tied", {"target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "tied",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"up_proj": 3, r"^model.layers.1.self_attn.[qk]_proj": 1},
            "alpha_pattern": {"layers.0.mlp.up_proj": 11, "proj": 100, "down_proj": 1},
        },
    ),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True}),
    "biases": ("untied", {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "embeddings": ("untied", {"target_modules": EMBEDDINGS}),
    "tied-embedding": ("gemma", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("gpt2", {"target_modules": ["lm_head"]}),
    "kept-tied": ("tied", {"target_modules": EMBEDDINGS, "ensure_weight_tying": True}),
    "saved-head": ("tied", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": ("untied", {"modules_to_save": EMBEDDINGS}),
    "experts": ("qwen3-moe", {"target_modules": ["gate", "gate_proj", "up_proj", "down_proj"]}),
    "fused-experts": (
        "gpt-oss",
        {"target_parameters": ["0.mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ),
    "hybrid": ("qwen3_5_text", {"target_modules": "all-linear"}),
}


def load(folder, **options):
    options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    return model.eval()


def logits(model):
    found = model(input_ids=torch.tensor([published.TEXT]), use_cache=False).logits[0]
    return found[:, :: published.STRIDE].double().numpy().round(6).tolist()


def fp8(case, scratch):
    folder = published.write_fp8(scratch, case)
    how = json.loads((folder / "config.json").read_text())["quantization_config"]
    widen = transformers.FineGrainedFP8Config(**how, dequantize=True)
    return logits(load(folder, quantization_config=widen))


def mxfp4(case, scratch):
    _, stored = published.in_mxfp4({}, {"down_proj": np.zeros((2, 64, 3))})
    return convert_moe_packed_tensors(*map(torch.tensor, stored.values())).tolist()


def gpt_oss(case, scratch):
    folder = checkpoints.write(scratch, *published.in_mxfp4(*published.gpt_oss()))
    model = load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    return logits(model.float())


def adapter(case, scratch):
    name, options = ADAPTERS[case]
    folder, saved = checkpoints.write(scratch, *published.base(name)), HERE / "adapters" / case

    def base():
        torch.manual_seed(0)
        model = load(folder)
        if case == "resized":
            model.resize_token_embeddings(262, mean_resizing=False)
        return model

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, lora_alpha=3, **options))
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter += 0.25 * torch.randn_like(parameter)
    model.save_pretrained(saved)
    (saved / "README.md").unlink()
    config = json.loads((saved / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = None
    (saved / "adapter_config.json").write_text(json.dumps(config) + "\n")

    trained, again = logits(model.eval()), peft.PeftModel.from_pretrained(base(), saved).eval()
    np.testing.assert_allclose(logits(again), trained, atol=1e-5)
    # Merging into a tied matrix changes the embedding and the head at once, which training did not.
    merges = np.allclose(merged := logits(again.merge_and_unload()), trained, atol=1e-4)
    return {"base": name, "is_merged": merges, "logits": merged if merges else trained}


def update(stem, makers):
    path = HERE / f"{stem}.json"
    found = json.loads(path.read_text()) if path.exists() else {}
    found["versions"] = {"transformers": transformers.__version__, "peft": peft.__version__}
    for case in [case for case in makers if case not in found]:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            found[case] = makers[case](case, Path(scratch))
        lines = [f'"{key}": {json.dumps(value, separators=",:")}' for key, value in found.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    update("adapters", dict.fromkeys(ADAPTERS, adapter))
    update("quantized", {"mxfp4": mxfp4, "gpt-oss": gpt_oss, **dict.fromkeys(published.FP8, fp8)})
