"""This module writes tiny checkpoints as they are published: quantized, or under an adapter."""

import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

from tests import golden
from tests.support import checkpoints, families

TEXT = np.random.RandomState(3).randint(256, size=9).tolist()
STRIDE = 29  # the golden files have the logits of one token in so many
_SMALL = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 2, "head_dim": 4}
BASES = {
    "tied": checkpoints.llama(**_SMALL),
    "untied": checkpoints.llama(**_SMALL, tie_word_embeddings=False, attention_bias=True),
    "gemma": checkpoints.gemma(**_SMALL),
    "gpt2": checkpoints.gpt2(n_embd=12, n_positions=16),
}

# Each has its base, the size of a block, and the type of the scales.
FP8 = {
    "float32": ("untied", (4, 2), np.float32),
    "bfloat16": ("tied", (2, 4), ml_dtypes.bfloat16),
    "ue8m0": ("tied", (4, 4), ml_dtypes.float8_e8m0fnu),
    "ue8m0-bytes": ("tied", (4, 4), np.uint8),
    "one-scale": ("untied", None, np.float32),
    "experts": ("qwen3-moe", (4, 4), np.float32),
}


def base(name):
    """Returns the config and the tensors of one of `BASES` or `families.CONFIGS`."""
    if name in BASES:
        return BASES[name], checkpoints.random_tensors(BASES[name])
    return families.CONFIGS[name], families.random_tensors(name)


def in_fp8(config, tensors, block, scale_type=np.float32):
    """Returns a config and its tensors with random FP8 in the projections, but for one kind."""
    rng, stored = np.random.RandomState(4), dict(tensors)
    for name, values in sorted(tensors.items()):
        if name.endswith(("_proj.weight", "_proj")) and "o_proj" not in name:
            *stack, rows, columns = values.shape
            grid = (*stack, -(-rows // block[0]), -(-columns // block[1])) if block else ()
            stored[name] = (256 * values).astype(ml_dtypes.float8_e4m3fn)
            scales = np.array(2 ** rng.uniform(-9, -7, grid))
            if scale_type == np.uint8:
                scales = np.log2(scales).round() + 127
            stored[f"{name}_scale_inv"] = scales.astype(scale_type)
    how = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": ["o_proj"]}
    return config | {"quantization_config": how}, stored


def in_mxfp4(config, tensors):
    """Returns a config and its tensors with random MXFP4 in the fused experts."""
    rng, stored = np.random.RandomState(5), dict(tensors)
    for name in sorted(name for name in tensors if name.endswith("_proj")):
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        stored[f"{name}_blocks"] = rng.randint(256, size=(*shape, 16)).astype(np.uint8)
        stored[f"{name}_scales"] = rng.randint(121, 125, size=shape).astype(np.uint8)
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, stored


def gpt_oss():
    """Returns the config and the tensors of a gpt-oss whose sizes MXFP4 can hold."""
    layout = families.recorded("gpt-oss")["tensors"]
    sizes = {36: 32, 22: 64, 44: 128}
    layout = {k: ([sizes.get(n, n) for n in shape], mean) for k, (shape, mean) in layout.items()}
    config = families.CONFIGS["gpt-oss"] | {"hidden_size": 32, "intermediate_size": 64}
    return config, families.random_tensors("gpt-oss", layout=layout)


def write_fp8(folder, case):
    """Writes the checkpoint of one of `FP8`, and returns its folder."""
    name, *how = FP8[case]
    return checkpoints.write(folder, *in_fp8(*base(name), *how))


def copy_adapter(folder, case):
    """Copies an adapter that PEFT saved, and returns the new folder."""
    return shutil.copytree(Path(golden.__file__).with_name("adapters") / case, folder)


@jax.jit
def _forward(model):
    return model.forward(np.array([TEXT], np.int32))


def logits(model):
    """Returns the logits that the golden files have."""
    return np.asarray(_forward(model))[0, :, ::STRIDE]
