"""What the H100's compiler makes of the real loop, for the shapes of Llama-3-8B."""

import functools

import pytest

from experiments.support.model_configs import LLAMA_1B, LLAMA_8B
from tests.scale.count import DRAFTS, Case, Loop, product_rows

pytestmark = pytest.mark.gpu_compile

KERNELS = ["pallas-mosaic-gpu", "pallas-triton"]


@functools.cache
def compiled(kernels=KERNELS[0], **options):
    return Loop(Case(kernels=kernels, **options))


def layer_launches(shallow, deep):
    """Returns the launches that one more layer adds to a round, whichever model it is in.

    The shallow one must not be too shallow. With few layers XLA repeats the rotary angles in each
    layer's launches, where deeper models compute them once a pass.
    """
    first, second = shallow.round.launches, deep.round.launches
    products = sum(each.is_product for each in second) - sum(each.is_product for each in first)
    return (len(second) - len(first)) / (products / 4)


def assert_nothing_is_copied(found):
    assert found.weight_copies() == found.cache_copies() == []
    assert found.memory.temp_size_in_bytes < 64e6


def test_one_row_drafts_copies_nothing_and_takes_14_launches_a_layer():
    whole = compiled(layers=32, draft=True)
    products = sum(each.is_product for each in whole.round.launches)
    assert products == 4 * 32 + 1 + DRAFTS * (4 * 16 + 1)
    assert max(product_rows(whole.program.everything(), LLAMA_8B)) > DRAFTS
    assert max(product_rows(whole.program.everything(), LLAMA_1B)) <= 16
    assert_nothing_is_copied(whole)
    assert layer_launches(compiled(layers=8, draft=True), whole) <= 14


def test_at_256_rows_the_default_gives_way_to_plain_decoding():
    whole = compiled(layers=32, draft=True, batch=256, capacity=1024)
    assert 256 <= max(product_rows(whole.program.everything(), LLAMA_8B)) <= 512
    assert whole.weight_copies() == whole.cache_copies() == []


def test_the_switch_among_widths_copies_nothing():
    found = compiled(layers=4, draft=True, batch=64)
    rows = product_rows(found.program.everything(), LLAMA_8B)
    assert len(rows) > 1 and rows[0] == 64
    assert found.weight_copies() == found.cache_copies() == []


@pytest.mark.long(keep=1)
@pytest.mark.parametrize("kernels", KERNELS[::-1])
def test_int8_weights_are_not_copied(kernels):
    assert_nothing_is_copied(compiled(kernels, layers=2, draft=True, k=DRAFTS, int8=True))


@pytest.mark.long(keep=2)
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("kernels", KERNELS)
def test_a_layer_of_plain_decoding_takes_at_most_14_launches(kernels, batch):
    assert layer_launches(*(compiled(kernels, layers=n, batch=batch) for n in (6, 8))) <= 14


def test_top_p_adds_few_launches_and_no_sync_to_four_drafts():
    without, with_top_p = (
        compiled(layers=2, draft=True, k=DRAFTS, top_p=p).round for p in (0.0, 0.9)
    )
    assert 0 < len(with_top_p.launches) - len(without.launches) < 150
    assert with_top_p.syncs == without.syncs
