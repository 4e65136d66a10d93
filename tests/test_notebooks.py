"""The notebooks run in a real kernel, and show what they say they do."""

import os
import re
import tempfile
from pathlib import Path

import jax
import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent.parent / "experiments" / "notebooks"


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


def drawn(cell):
    (result,) = [output for output in cell.outputs if output.output_type == "execute_result"]
    return result.data["text/html"]


@pytest.fixture
def run(folder, tmp_path):
    """Executes a notebook, and returns its cells by id. If `tiny`, only the model names change."""

    def execute(name, tiny=True):
        notebook = read(name)
        cells = {cell.id: cell for cell in notebook.cells}
        env = os.environ | {"IPYTHONDIR": str(tmp_path)}
        if tiny:
            paths = {"TARGET": str(folder("llama")), "DRAFT": str(folder("llama", noise=0.05))}
            names = re.findall(r"^(\w+) = ", cells["models"].source, re.M)
            cells["models"].source = "\n".join(f"{each} = {paths[each]!r}" for each in names)
            env["HF_HUB_OFFLINE"] = "1"
            env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling is most of the time
            if jax.__version__.startswith("0.10."):
                flags = env.get("XLA_FLAGS", "")
                env["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
        with tempfile.TemporaryDirectory() as sockets:  # tmp_path can be too long for a socket
            manager = AsyncKernelManager(
                kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # leaves this Python's own
                transport="ipc",
                ip=f"{sockets}/kernel",
            )
            client = NotebookClient(notebook, km=manager, timeout=300)
            client.execute(cwd=tmp_path, env=env, cleanup_kc=True)
        return cells

    return execute


@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
def test_a_notebook_is_valid_without_outputs_and_its_links_lead_to_files(name):
    nbformat.validate(notebook := read(name))
    for cell in notebook.cells:
        assert not cell.get("outputs") and not cell.get("execution_count")
        if cell.cell_type == "markdown":
            for path in re.findall(r"\]\(([^)#]+)", cell.source):
                assert (NOTEBOOKS / path).is_file()


@pytest.mark.parametrize(
    "models",
    [
        pytest.param("tiny", marks=[pytest.mark.thorough, pytest.mark.long(keep=0)]),
        pytest.param("real", marks=pytest.mark.hub),
    ],
)
def test_the_first_run_draws_its_trace_and_gives_the_plain_tokens(run, models):
    cells = run("1-first-run", tiny=models == "tiny")
    assert 'class="specjax-trace' in drawn(cells["trace"])
    assert re.findall(r"same tokens: (\w+)", printed(cells["same"])) == ["True"] * 3
    assert re.search(r"A round accepts [\d.]+ of 4 drafts", printed(cells["ledger"]))


@pytest.mark.thorough
def test_the_round_by_hand_gives_the_tokens_of_generate(run):
    cells = run("2-the-round")
    assert printed(cells["pure"]) == "same state: True\nthe output of start: []\n"
    phases = [line.split()[0] for line in printed(cells["stages"]).splitlines()]
    assert phases == ["VERIFIED", "DECIDED", "STAGED", "PUBLISHED"]
    assert printed(cells["same"]) == "same tokens: True\n"
    assert 'class="specjax-trace' in drawn(cells["same"])


@pytest.mark.thorough
def test_the_drafter_passes_and_then_fails_and_is_timed(run):
    cells = run("3-your-own-drafter")
    assert printed(cells["check"]).endswith("\nPASSED\n")
    assert printed(cells["fault"]).endswith("\nFAILED: exact, statistical\n")
    assert 'class="specjax-trace' in drawn(cells["trace"])
    report = drawn(cells["bench"])
    assert all(part in report for part in ("<table", "induction, k = 4", "lookup, k = 4"))
