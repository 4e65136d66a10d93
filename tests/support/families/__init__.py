"""Tiny checkpoints of the model families, with one module here for each family.

A module has `CONFIGS`, the contents of config.json by a name for each. The first one is tested in
the default tier. It may also have `adjusted(name, values)`, which returns a tensor's random values
rescaled. `python -m tests.golden.make_models NAME` records a config's tensors and transformers'
results, and the shared tests then cover it.
"""

import importlib
import pkgutil
import zlib

import numpy as np

from tests import golden
from tests.support import checkpoints

_MODULES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]
_OWNERS = {name: module for module in _MODULES for name in module.CONFIGS}
CONFIGS = {name: module.CONFIGS[name] for name, module in _OWNERS.items()}
FIRSTS = [next(iter(module.CONFIGS)) for module in _MODULES]

_rng = np.random.RandomState(2)  # a frozen stream
TEXT = _rng.randint(256, size=75).tolist()
PROMPTS = [_rng.randint(256, size=size).tolist() for size in (1, 3, 17, 70)]
NEW_TOKENS = 20
STRIDE = 37  # the golden files have the logits of one token in so many


def recorded(name):
    """Returns a config's golden file."""
    return golden.read(f"models/{name}")


def random_tensors(name, seed=0, noise=0.0, layout=None):
    """Returns random weights. With `noise`, the model often agrees with the one without it.

    `layout` gives each tensor's shape, and the value around which it is drawn.
    """
    adjusted = getattr(_OWNERS[name], "adjusted", lambda _, values: values)
    tensors = {}
    for tensor, (shape, centre) in (layout or recorded(name)["tensors"]).items():
        rng = np.random.RandomState([seed, zlib.crc32(tensor.encode())])
        values = rng.standard_normal(shape) + noise * rng.standard_normal(shape)
        tensors[tensor] = np.array(adjusted(tensor, centre + 0.25 * values), np.float32)
    return tensors


def write(folder, name, seed=0, noise=0.0, layout=None):
    """Writes a config's checkpoint, and returns its folder."""
    return checkpoints.write_chat(folder, CONFIGS[name], random_tensors(name, seed, noise, layout))
