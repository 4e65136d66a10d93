"""A process that was forked while JAX was running gets an error, where it would hang."""

import os
import subprocess
import sys

import pytest

from tests.support.pages import ROOT

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def outcomes(checkpoint, when):
    command = [sys.executable, "-m", "tests.support.forks", checkpoint, when]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.rsplit(" ", 1) for line in done.stdout.splitlines())


@pytest.mark.thorough
def test_a_fork_works_until_jax_has_started_and_is_then_told_to_use_spawn(folder):
    calls = "load generate stream next rollout init step begin forward check from_function"
    calls += " language_model"
    expected = {"early": "works", **dict.fromkeys(calls.split(), "refused"), "parent": "1"}
    assert outcomes(folder("llama"), "after") == expected


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows an earlier fork")
def test_a_fork_from_before_the_import_is_seen_too(folder):
    assert outcomes(folder("llama"), "before") == {
        "JAX started in the child": "works",
        "JAX started in the parent": "refused",
    }
