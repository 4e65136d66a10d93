"""This module compares and measures loaded weights."""

import subprocess
import sys

import jax
import numpy as np


def assert_same_weights(a, b):
    """Asserts that two models hold equal arrays, whatever their cards say."""
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y)


def load_peak(source, **options):
    """Returns a new process's peak memory before and after loading, and the weights' bytes."""
    script = f"""
import re, jax, specjax as sj
from specjax_models.devices import backends
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
backends.choose("auto")
before, model = peak(), jax.block_until_ready(sj.load({str(source)!r}, **{options}))
print(before, peak(), sum(leaf.nbytes for leaf in jax.tree.leaves(model)))
"""
    return map(int, subprocess.check_output([sys.executable, "-c", script]).split())
