import functools

import pytest

import specjax as sj
from tests.mesh.meshes import CONFIGS, mesh_of
from tests.support import checkpoints


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The folder of one of `meshes.CONFIGS`."""

    @functools.cache
    def write(name="llama", noise=0.0):
        tensors = checkpoints.random_tensors(CONFIGS[name], noise=noise)
        return checkpoints.write(tmp_path_factory.mktemp(name), CONFIGS[name], tensors)

    return write


@pytest.fixture(scope="session")
def spread(stored):
    """The same, loaded onto a mesh of some shape, or onto one device."""

    @functools.cache
    def load(shape, name="llama", noise=0.0, **options):
        mesh = shape and mesh_of(shape)
        return sj.load(stored(name, noise), mesh=mesh, progress=False, **options)

    return load
