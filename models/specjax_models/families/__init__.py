"""The families of checkpoints that load, by the `model_type` of their config.json."""

from specjax_models.families import gpt2, llama
from specjax_models.families.base import Family

FAMILIES: dict[str, Family] = {"gpt2": gpt2.FAMILY, "llama": llama.FAMILY}
