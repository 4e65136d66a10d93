import dataclasses

import jax
import pytest
from jax.sharding import AbstractMesh, use_abstract_mesh

from specjax_kernels import BACKENDS, blocks
from tests.support.chips import ABSTRACT


@pytest.mark.parametrize("kernel", ["attention", "residual"])
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_every_entry_has_the_sizes_of_its_default(kernel, backend):
    table, found = blocks.read(), blocks.lookup(kernel, backend)
    names = table[kernel, found.backend, "default"].sizes.keys()
    assert all(e.sizes.keys() == names for e in table.values() if e.key[:2] == found.key[:2])


@pytest.mark.parametrize(("chip", "device"), [("v5p", "TPU v5"), ("H100", "default")])
def test_the_entry_is_that_of_the_device_compiled_for(chip, device):
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=ABSTRACT[chip])):
        assert blocks.lookup("attention", "pallas-tpu").device == device


def test_other_sizes_reach_a_function_that_was_already_traced():
    tile = jax.jit(lambda: blocks.lookup("residual", "pallas-triton").sizes["tile"])
    before = tile()
    with blocks.using("residual", {"tile": 16}), blocks.using("attention", {"stages": 1}):
        assert tile() == 16
    assert tile() == before != 16
    with blocks.using("residual", {"tiles": 16}), pytest.raises(ValueError, match="no size tiles"):
        tile()


@pytest.mark.parametrize(
    ("kernel", "size", "cause"),
    [
        ("sampling", 16, "choose from attention, residual"),
        ("residual", 0, "tile must be a positive integer"),
        ("residual", "16", "tile must be a positive integer"),
    ],
)
def test_sizes_that_could_not_apply_are_refused(kernel, size, cause):
    with pytest.raises(ValueError, match=cause), blocks.using(kernel, {"tile": size}):
        pass


def test_recording_keeps_the_other_entries_and_the_layout(tmp_path):
    path, table = tmp_path / "blocks.json", blocks.read()
    entry = table["residual", "pallas-tpu", "default"]
    blocks.record(entry, path)
    assert path.read_text() == blocks.TABLE.read_text()
    for tile in (128, 256):
        new = dataclasses.replace(entry, device="a chip", sizes={"rows": 8, "tile": tile})
        blocks.record(new, path)
        assert blocks.read(path) == table | {new.key: new}


def test_another_format_is_refused(tmp_path):
    (path := tmp_path / "blocks.json").write_text('{"format": 2, "entries": []}')
    with pytest.raises(ValueError, match="has format 2; this version reads 1"):
        blocks.read(path)
