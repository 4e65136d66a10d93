"""This module makes `sj.check` run only a part of its plan.

Every trial compiles a round of its own, so a test about one trial saves most of its time by leaving
out the others. The checks on a real target run as usual.
"""

import contextlib
from unittest import mock

from specjax.checker.plan import CheckPlan

VARIED = "with settings and a long text"


def main_toy_only():
    """Returns a context in which no further trial follows the main toy."""
    return mock.patch.object(CheckPlan, "_further_toy_trials", lambda plan: ())


@contextlib.contextmanager
def only_trials(*endings):
    """Leaves out the main toy, and each further toy trial whose name has none of these endings."""
    every_trial = CheckPlan._further_toy_trials

    def chosen(plan):
        return [trial for trial in every_trial(plan) if trial.name.endswith(endings)]

    with (
        mock.patch.object(CheckPlan, "_on_main_toy", lambda plan, layout: ([], True)),
        mock.patch.object(CheckPlan, "_further_toy_trials", chosen),
    ):
        yield
