import dataclasses
import hashlib
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax.support.descriptions import describe
from tests.support.plug_ins import Affine, Penalty

COMPARED = [field.name for field in dataclasses.fields(sj.Manifest) if field.compare]


@pytest.fixture(scope="module")
def state(tiny):
    decoder = sj.Decoder(tiny(), draft=tiny(noise=0.05), k=4)
    return sj.init(decoder, [[1, 2, 3]] * 4, jax.random.key(0), temperature=0.7, max_new_tokens=9)


@pytest.fixture(scope="module")
def manifest_of(tiny, state):
    def make(target=None, **options):
        decoder = sj.Decoder(target or tiny(), **{"draft": tiny(noise=0.05), "k": 4} | options)
        return sj.Manifest.of(decoder, state)[0]

    return make


def test_a_result_carries_the_manifest_of_its_first_round(tiny, manifest_of):
    options = {"draft": tiny(noise=0.05), "k": 4, "temperature": 0.7, "max_new_tokens": 9}
    first, second, *_ = (r.manifest for r in sj.generate(tiny(), [[1, 2, 3]] * 4, **options))
    assert first == manifest_of() and first.digest != second.digest
    assert (first.prefix, first.cache_length, first.positions) == ((1, 2, 3), 2, (2, 3, 4, 5, 6))
    assert (first.schedule, first.temperature, first.dtype) == ("fixed(k=4)", 0.7, "float32")
    assert f"jax {jax.__version__}" in first.software and first.backend == tiny().backend.name
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.layout = "retained_frontier"


def test_each_field_changes_the_digest_and_has_an_error_of_its_own(manifest_of):
    manifest, raised = manifest_of(), set()
    for name in COMPARED:
        other = dataclasses.replace(manifest, **{name: "other"})
        with pytest.raises(sj.errors.ManifestMismatch, match=name) as error:
            manifest.require(other)
        assert other.digest != manifest.digest
        raised.add(error.type)
    assert len(raised) == len(COMPARED)


def test_versions_names_and_the_back_end_block_nothing(manifest_of):
    manifest = manifest_of()
    other = dataclasses.replace(manifest, software=("jax 9.0",), names=("moved",), backend="other")
    manifest.require(other)
    assert other.digest == manifest.digest


def test_real_changes_are_told_apart(tiny, manifest_of):
    def tuned(model):
        first, *rest = jax.tree.leaves(model)
        return jax.tree.unflatten(jax.tree.structure(model), [first + 1, *rest])

    errors, manifest = sj.errors, manifest_of()
    for error, options in [
        (errors.TargetRevisionMismatch, {"target": tiny(seed=9)}),
        (errors.AdapterMismatch, {"target": tuned(tiny())}),
        (errors.DtypeMismatch, {"target": tiny(dtype="bfloat16")}),
        (errors.DraftRevisionMismatch, {"draft": tiny()}),
        (errors.DraftAdapterMismatch, {"draft": tuned(tiny(noise=0.05))}),
        (errors.DraftDtypeMismatch, {"draft": tiny(noise=0.05, quantize="int8")}),
        (errors.DrafterMismatch, {"draft": None}),
        (errors.LayoutMismatch, {"layout": "retained_frontier"}),
        (errors.DraftProcessorMismatch, {"draft_processors": [Penalty()]}),
    ]:
        with pytest.raises(error):
            manifest.require(manifest_of(**options))
    orders = [Penalty(), Affine()], [Affine(), Penalty()], [Penalty(0.5), Affine()]
    assert len({manifest_of(processors=order).processors for order in orders}) == 3


def test_a_checkpoint_is_the_same_in_any_folder_and_on_any_back_end(folder, tmp_path, manifest_of):
    moved = sj.load(shutil.copytree(folder("llama"), tmp_path / "moved"), backend="xla")
    assert manifest_of(moved) == manifest_of()


def test_an_adapter_is_told_by_values_and_their_places(tiny, manifest_of):
    assert manifest_of(jax.tree.map(jnp.copy, tiny())) == manifest_of()
    swapped = jax.tree.map(lambda leaf: leaf, tiny())
    swapped.mlp_norm, swapped.attention_norm = swapped.attention_norm, swapped.mlp_norm
    assert manifest_of(swapped).adapter is not None


def test_a_manifest_survives_json_and_its_digest_is_as_documented(manifest_of):
    record = json.loads(json.dumps(manifest_of().to_dict()))
    assert sj.Manifest.from_dict(record) == manifest_of()
    hashed = sorted(set(COMPARED) - {"rows"})  # which is None under a fixed k
    canonical = json.dumps({name: record[name] for name in hashed}, separators=(",", ":"))
    assert record["digest"] == hashlib.sha256(canonical.encode()).hexdigest()
    for change, cause in [({"remaining": 1}, "edited"), ({"format_version": 3}, "version 3")]:
        with pytest.raises(ValueError, match=cause):
            sj.Manifest.from_dict(record | change)


def test_a_description_holds_values_and_no_addresses():
    assert describe(Affine(0.5, (1, 2))) == "Affine(scale=0.5, bias=[1, 2])"
    assert describe([len, {2, 1}, object()]) == "[len, {1, 2}, object()]"

    class Plain:
        def __init__(self, scale):
            self.scale, self.itself = scale, self

    def scaling(scale):
        return lambda logits, shift=2: scale * logits + shift

    assert describe(scaling(5)) == "<lambda>(shift=2, scale=5)"
    assert describe(Plain(1)) == describe(Plain(1)) != describe(Plain(5))
    table = np.arange(5000, dtype="int32")
    assert describe(table) == describe(jnp.asarray(table)) != describe(table % 4999)
