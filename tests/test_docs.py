"""The docs' examples run, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import specjax as sj

ROOT = Path(__file__).parent.parent


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", read(page), re.S)


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "docs/methods.md", "docs/round.md", "docs/settings.md", "docs/state.md"),
        *(
            pytest.param(f"docs/{page}.md", marks=pytest.mark.thorough)
            for page in ("learned", "bench", "ledger")
        ),
    ],
)
def test_the_python_in_the_docs_runs(page, tiny, monkeypatch, capsys):
    target, draft = tiny(), tiny(noise=0.05)
    monkeypatch.setattr(sj, "load", lambda name, **_: draft if "135M" in name else target)
    exec("\n".join(text for kind, text in blocks(page) if kind == "python"), {"__name__": __name__})
    assert capsys.readouterr().out


def test_the_tutorial_gives_what_it_shows(tmp_path):
    def steady(text):  # rounding and sampling differ between processors
        return re.sub(r"\d\.\de-1\d|[\d,]+ outcomes|observed [\d.]+", "", " ".join(text.split()))

    file, statuses = tmp_path / "bigram.py", []
    for kind, text in blocks("docs/tutorial.md"):
        if kind == "python":
            assert len(text.splitlines()) == 20
            file.write_text(text)
        elif kind == "diff":
            file.write_text(file.read_text().replace(*(line[1:] for line in text.splitlines())))
        elif kind == "console":
            command, shown = text.removeprefix("$ ").split("\n", 1)
            done = subprocess.run(
                [sys.executable, "-P", "-m", *shlex.split(command)],
                cwd=tmp_path,
                env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
                capture_output=True,
                text=True,
            )
            assert steady(done.stdout) == steady(shown), done.stderr
            statuses.append(done.returncode)
    assert statuses == [0, 1]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_their_file_heading_or_test(page):
    for label, link in re.findall(r"\[([^\]\n]+)\]\((?!https?:)([^)\s]+)\)", read(page)):
        path, _, anchor = link.partition("#")
        if path.endswith(".png"):
            assert (page.parent / path).is_file()
            continue
        text = read(page.parent / path if path else page)
        headings = [h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in headings
        assert not label.startswith("test_") or f"def {label}(" in text


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^.*/pytest$", read("README.md"), re.M)
    assert command in read(".ci/run").splitlines()
