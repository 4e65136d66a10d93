"""States of models with sliding windows, saved far past their windows."""

import pytest

import specjax as sj
from tests import golden
from tests.golden import saved, windowed
from tests.mesh.meshes import mesh_of


@pytest.mark.parametrize("name", ["mixed", pytest.param("sliding", marks=pytest.mark.thorough)])
def test_a_state_of_format_1_resumes_past_its_window(tmp_path, name):
    decoder = windowed.decoder(tmp_path, name)
    state = sj.resume(windowed.HERE / "windowed-1" / name, decoder)
    assert saved.finish(decoder, state) == golden.read("windowed-1")[name] != state.output()
    assert state.cache.rings


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize("name", windowed.CONFIGS)
def test_rings_move_between_one_device_and_a_mesh_that_copies_their_head(tmp_path, name):
    whole, sharded = (windowed.decoder(tmp_path, name, mesh=m) for m in (None, mesh_of("1x2")))
    state = sj.resume(windowed.HERE / "windowed-2" / name, sharded)
    (ring,) = state.cache.rings.values()
    assert (ring.keys.shape[2], ring.keys.addressable_shards[0].data.shape[2]) == (2, 1)
    sj.save(tmp_path / "state", sharded, sj.step(sharded, state)[0])
    state = sj.resume(tmp_path / "state", whole)
    assert saved.finish(whole, state) == golden.read("windowed-2")[name]
