"""States of models with sliding windows, saved far past their windows."""

import pytest

import specjax as sj
from tests import golden
from tests.golden import saved, windowed


@pytest.mark.parametrize("name", ["mixed", pytest.param("sliding", marks=pytest.mark.thorough)])
def test_a_state_of_format_1_resumes_past_its_window(tmp_path, name):
    decoder = windowed.decoder(tmp_path, name)
    state = sj.resume(windowed.HERE / "windowed-1" / name, decoder)
    assert saved.finish(decoder, state) == golden.read("windowed-1")[name] != state.output()
