"""The run-time check of the source's shape annotations is on, and can fail."""

import numpy as np
import pytest

import specjax as sj
from tests.support.shapes import ShapeError


def test_an_argument_of_another_shape_or_dtype_is_caught():
    history = sj.History(np.zeros((2, 4), int), np.ones(2, int), np.ones(2, int))
    assert history.since(np.zeros(2, int)).shape == (2, 4)
    for start in np.zeros(1, int), np.zeros(2, float):
        with pytest.raises(ShapeError, match=r"History\.since"):
            history.since(start)
