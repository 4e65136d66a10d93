import pytest

from tests.kernels.backends import races_found


@pytest.fixture(autouse=True)
def _no_races():
    yield
    assert not races_found()
