import pytest

from specjax_models.devices.native import build
from tests.support.hardware import COUPLED, WIDE
from tests.support.tiers import grid

FASTEST = build.fastest_variant()  # each of the others takes seconds to compile
VARIANTS = [WIDE, COUPLED, *(variant for variant in build.VARIANTS if variant.runs_here)]


@pytest.fixture(
    params=grid(VARIANTS, quick=lambda variant: variant == FASTEST),
    ids=lambda variant: variant.name,
)
def variant(request):
    """A build of the native kernels, registered."""
    build.register(request.param)
    return request.param
