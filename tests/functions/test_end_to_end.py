"""From end to end: the docs page, and sharded weights."""

import pytest

from tests.functions import sharded
from tests.support.pages import blocks

pytestmark = pytest.mark.thorough


def test_the_python_in_the_docs_runs(capsys):
    code = [text for kind, text in blocks("docs/own-models.md") if kind == "python"]
    exec("\n".join(code), {"__name__": __name__})
    lines = capsys.readouterr().out.splitlines()
    assert lines[-4] == "PASSED" and [line[0] for line in lines[-3:]] == ["0", "1", "2"]


@pytest.mark.long(keep=1)
@pytest.mark.parametrize("axes", ["Explicit", "Auto"])
def test_sharded_weights_and_caches_stay_sharded(axes, compilations):
    sharded.main(axes, compilations)
