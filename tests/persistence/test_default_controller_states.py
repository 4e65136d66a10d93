"""A state goes on under the costs that it began with, whatever the table of costs says by then."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import specjax as sj
from specjax_models.devices import costs
from specjax_models.devices.native.build import VARIANTS
from tests.golden import default_controller as golden

HAS_AVX2 = next(variant for variant in VARIANTS if variant.name == "avx2").runs_here
AVX2 = [pytest.mark.native, pytest.mark.skipif(not HAS_AVX2, reason="the CPU has no AVX2")]


@pytest.mark.parametrize(
    "backend", ["xla", pytest.param("native-avx2", marks=[pytest.mark.thorough, *AVX2])]
)
def test_a_state_from_before_prices_by_rows_goes_on_to_the_same_tokens(tmp_path, backend):
    decoder = golden.decoder(tmp_path, backend)
    state = sj.resume(golden.FOLDER / backend, decoder)
    assert {manifest.rows for manifest in sj.Manifest.of(decoder, state)} == {None}
    sj.save(tmp_path / "again", decoder, state)
    expected = json.loads((golden.FOLDER / "outcomes.json").read_text())[backend]
    assert golden.finish(decoder, sj.resume(tmp_path / "again", decoder)) == expected


@pytest.mark.thorough
def test_a_new_table_changes_a_new_state_and_not_a_saved_one(tiny, tmp_path, monkeypatch):
    decoder = sj.Decoder(tiny(backend="xla"), draft="lookup")

    def start():
        return sj.init(decoder, [[1, 2, 1, 2]] * 3, jax.random.key(0), temperature=0.3)

    sj.save(tmp_path, decoder, start())
    before = golden.finish(decoder, start())
    monkeypatch.setitem(costs.RATES, "cpu", dataclasses.replace(costs.RATES["cpu"], balance=0.01))
    jax.clear_caches()
    assert golden.finish(decoder, sj.resume(tmp_path, decoder)) == before
    assert golden.finish(decoder, start())["tokens"] != before["tokens"]


def test_a_state_resumes_without_the_cache_of_a_drafter_that_was_priced_out(tiny, tmp_path):
    decoder = sj.Decoder(tiny(), draft=tiny(noise=0.05))
    state = sj.init(decoder, [[1, 2, 3]] * 32, jax.random.key(0))
    assert state.drafter == ()
    sj.save(tmp_path, decoder, state)
    jax.tree.map(np.testing.assert_array_equal, sj.resume(tmp_path, decoder), state)


def test_a_manifest_has_the_rows_and_the_tariff_and_refuses_a_damaged_one(tiny):
    decoder = sj.Decoder(tiny(), draft="lookup")
    two, three = (
        sj.Manifest.of(decoder, sj.init(decoder, [[1]] * rows, jax.random.key(0)))[0]
        for rows in (2, 3)
    )
    with pytest.raises(sj.errors.RowsMismatch, match="it has 2, and here it is 3"):
        two.require(three)
    record = json.loads(json.dumps(two.to_dict()))
    assert sj.Manifest.from_dict(record).tariff == two.tariff != three.tariff
    for damaged in [], {}, record["tariff"] | {"depth": -1}, record["tariff"] | {"row": "x"}:
        with pytest.raises(ValueError, match="tariff is damaged"):
            sj.Manifest.from_dict(record | {"tariff": damaged})
