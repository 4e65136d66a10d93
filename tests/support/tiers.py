"""This module divides a test's cases between the default tier and the thorough one."""

import itertools

import pytest


def thorough(*values):
    """Returns one case of a test, which only the thorough tier runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def grid(*axes, quick):
    """Returns every combination of the axes as a case. It is thorough unless `quick(*case)`.

    An axis holds values or `pytest.param`s, whose marks are kept.
    """
    cases = []
    for parts in itertools.product(*axes):
        params = [part if hasattr(part, "marks") else pytest.param(part) for part in parts]
        values = [value for param in params for value in param.values]
        marks = [mark for param in params for mark in param.marks]
        slow = [] if quick(*values) else [pytest.mark.thorough]
        cases.append(pytest.param(*values, marks=[*marks, *slow]))
    return cases
