"""Block FP8 and MXFP4, against transformers and against a loop over the weights."""

import json

import ml_dtypes
import numpy as np
import pytest

import specjax as sj
from specjax_models.checkpoints.quantized import Widened, format_of
from specjax_models.checkpoints.tensor_reader import Tensors
from specjax_models.files import Files
from tests import golden
from tests.support import published
from tests.support.checkpoints import CONFIGS, random_tensors, write
from tests.support.tiers import thorough
from tests.support.weights import assert_same_weights

GOLDEN = golden.read("quantized")
UP = "model.layers.0.mlp.up_proj.weight"


def widened(folder, config, stored, dtype=np.float32):
    return Widened(
        Tensors(Files(write(folder, config, stored))), format_of(config), np.dtype(dtype)
    )


def by_hand(stored, block):
    """Returns the tensors in float32, with each FP8 weight times the scale of its block."""
    wide = {k: v.astype("f4") for k, v in stored.items() if not k.endswith("_scale_inv")}
    for name in [name for name in wide if f"{name}_scale_inv" in stored]:
        for *expert, i, j in np.ndindex(wide[name].shape):
            scale = stored[f"{name}_scale_inv"][*expert, i // block[0], j // block[1]]
            wide[name][*expert, i, j] *= np.float32(scale)
    return wide


@pytest.mark.parametrize("case", [thorough(c) if c == "experts" else c for c in published.FP8])
def test_fp8_gives_the_logits_of_transformers(tmp_path, case):
    model = sj.load(published.write_fp8(tmp_path, case), backend="xla")
    np.testing.assert_allclose(published.logits(model), GOLDEN[case], atol=1e-4)


@pytest.mark.thorough
def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers(tmp_path):
    model = sj.load(write(tmp_path, *published.in_mxfp4(*published.gpt_oss())), backend="xla")
    np.testing.assert_allclose(published.logits(model), GOLDEN["gpt-oss"], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_mxfp4_gives_the_weights_of_transformers(tmp_path, dtype):
    tensors = widened(tmp_path, *published.in_mxfp4({}, {"down_proj": np.zeros((2, 64, 3))}), dtype)
    assert (list(tensors), tensors.describe("down_proj")) == (["down_proj"], ((2, 64, 3), dtype))
    np.testing.assert_array_equal(tensors.view("down_proj").astype("f4"), GOLDEN["mxfp4"])


@pytest.mark.parametrize(
    ("shape", "block"),
    [((200, 3), (128, 2)), ((300, 5), (140, 128)), ((3, 7, 9), (4, 4)), ((2, 3, 3), (8, 8))],
)
def test_the_last_blocks_may_be_smaller_and_experts_have_their_own(tmp_path, shape, block):
    values = 0.25 * np.random.default_rng(0).standard_normal(shape)
    config, stored = published.in_fp8({}, {"up_proj": values}, block)
    found = widened(tmp_path, config, stored).view("up_proj")
    np.testing.assert_array_equal(found, by_hand(stored, block)["up_proj"])


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantize": "int8"}])
def test_fp8_in_a_bfloat16_checkpoint_loads_as_its_widened_copy_does(tmp_path, options):
    config, tensors = published.base("untied")
    narrow = {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()}
    with_fp8, stored = published.in_fp8(config, narrow, (8, 8))
    dtype = np.float32 if "dtype" in options else ml_dtypes.bfloat16
    wide = {k: v.astype(dtype) for k, v in by_hand(stored, (8, 8)).items()}
    stored[UP.replace("weight", "activation_scale")] = np.ones((), "f4")
    model = sj.load(write(tmp_path / "fp8", with_fp8, stored), **options)
    assert_same_weights(model, sj.load(write(tmp_path / "wide", config, wide), **options))
    assert model.card.config == config  # so what training saves does not claim to be FP8


def test_the_quantization_may_be_named_in_the_text_config(tmp_path):
    config = CONFIGS["gemma3-with-vision"]
    outer, stored = published.in_fp8(config, random_tensors(config), (16, 16))
    how = {"quantization_config": outer["quantization_config"]}
    inner = config | {"text_config": config["text_config"] | how}
    a, b = (sj.load(write(tmp_path / str(i), c, stored)) for i, c in enumerate([outer, inner]))
    assert_same_weights(a, b)
    assert "quantization" not in json.dumps(b.card.config)


@pytest.mark.parametrize(
    ("how", "changes", "message"),
    [
        ({"quant_method": "awq"}, {}, "quant_method = 'awq'"),
        ({"expert_dtype": "fp4"}, {}, "expert_dtype = 'fp4'"),
        ({"weight_block_size": [4]}, {}, r"weight_block_size = \[4\]"),
        ({"weight_block_size": [4, 8]}, {}, r"weight_block_size = \[4, 8\] implies"),
        ({}, {f"{UP}_scale_inv": None}, "up_proj.weight is FP8, and there is no"),
        ({}, {f"{UP}_scale_inv": np.ones((5, 3), "i4")}, "scales of .* are stored as I32"),
        ({}, {UP: np.ones((20, 12), "f4")}, "has FP8 scales, but is F32"),
        ({"quant_method": "mxfp4"}, {}, "is FP8"),
        (None, {}, "stored as F8_E4M3, which is not supported"),
    ],
)
def test_another_quantization_is_refused_by_name(tmp_path, how, changes, message):
    config, stored = published.in_fp8(*published.base("tied"), (4, 4))
    config["quantization_config"] = None if how is None else config["quantization_config"] | how
    stored = {k: v for k, v in (stored | changes).items() if v is not None}
    with pytest.raises(sj.CheckpointError, match=message):
        sj.load(write(tmp_path, config, stored))


def test_mxfp4_blocks_must_fit_their_scales(tmp_path):
    config, stored = published.in_mxfp4({}, {"down_proj": np.zeros((2, 64, 3))})
    stored["down_proj_scales"] = stored["down_proj_scales"][:1]
    with pytest.raises(sj.CheckpointError, match="down_proj is not MXFP4"):
        widened(tmp_path, config, stored).view("down_proj")
