"""This package translates each supported family's config.json into an `Architecture`.

`FAMILIES` maps the `model_type` of a config.json to its `Family`.
"""

from specjax_models.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    llama,
    mistral,
    qwen,
    qwen_hybrid,
    qwen_moe,
    smollm3,
    t5,
)
from specjax_models.families.base import Family

FAMILIES: dict[str, Family] = {
    "gemma3": gemma.WITH_VISION,
    "gemma3_text": gemma.FAMILY,
    "gemma4": gemma4.FAMILY.multimodal(),
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified": gemma4.UNIFIED.multimodal(),
    "gemma4_unified_text": gemma4.UNIFIED,
    "gpt2": gpt2.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "llama": llama.FAMILY,
    "ministral": mistral.FAMILY,  # what transformers saves a Mistral with layer_types as
    "mistral": mistral.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen_hybrid.QWEN3_5.multimodal(),
    "qwen3_5_moe": qwen_hybrid.QWEN3_5_MOE.multimodal(),
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_5_text": qwen_hybrid.QWEN3_5,
    "qwen3_moe": qwen_moe.FAMILY,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
    "smollm3": smollm3.FAMILY,
    "t5": t5.FAMILY,
}
