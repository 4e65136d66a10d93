"""YaRN, in the families that also load without it."""

from tests.support.checkpoints import llama

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200}
CONFIGS = {
    "qwen3-yarn": llama(model_type="qwen3", head_dim=16, rope_theta=1000, rope_scaling=_YARN),
    "llama-yarn": llama(
        head_dim=16,
        rope_parameters=_YARN
        | {"rope_theta": 500, "truncate": False, "beta_fast": 8, "beta_slow": 2}
        | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ),
    "qwen2-yarn": llama(
        model_type="qwen2",
        rope_theta=50,
        rope_scaling={"type": "yarn", "factor": 3.0, "attention_factor": 0.8},
    ),
}
