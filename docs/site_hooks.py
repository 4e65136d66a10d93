"""These MkDocs hooks make links to the repository's own files work on the built site.

A page links to a source file by its relative path, as in `../specjax/round.py`, which works in a
clone. For the site, each such file becomes a page under `repository/`, and the link is pointed at
that page. A link to a missing file is left alone, so that `--strict` reports it.
"""

import json
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds a page for each file outside `docs/` that a page links to, directly or not."""
    pending = [DOCS / file.src_uri for file in files.documentation_pages()]
    seen = set(pending)
    while pending:
        source = pending.pop()
        text = _as_markdown(source)
        if not source.is_relative_to(DOCS):
            files.append(file := File.generated(config, _uri(source), content=text))
            file.repository_path = source
        if source.suffix in (".md", ".ipynb"):
            linked = {(source.parent / link).resolve() for link in LINK.findall(text)}
            pending += (new := {path for path in linked - seen if _needs_page(path)})
            seen |= new
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Returns the page with its links pointed at the places that their files have on the site."""
    source = getattr(page.file, "repository_path", DOCS / page.file.src_uri)
    if source.suffix not in (".md", ".ipynb"):
        page.meta["search"] = {"exclude": True}
        return markdown

    def relocated(link: re.Match[str]) -> str:
        path = (source.parent / link[0]).resolve()
        if not path.is_relative_to(DOCS) and not _needs_page(path):
            return link[0]
        return Path(os.path.relpath(_uri(path), Path(page.file.src_uri).parent)).as_posix()

    return LINK.sub(relocated, markdown)


def _needs_page(path: Path) -> bool:
    """Returns whether this is a file or folder of the repository that lies outside `docs/`."""
    return path.exists() and path.is_relative_to(ROOT) and not path.is_relative_to(DOCS)


def _uri(path: Path) -> str:
    """Returns a file's place among the site's sources."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix().removesuffix(".md").lstrip(".")
    return f"repository/{name}.md"


def _as_markdown(path: Path) -> str:
    """Returns a page as it is, a notebook's cells, a folder's listing or a file's code."""
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if each.name != "__pycache__")
        return title + "".join(f"- `{name}`\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    if path.suffix == ".ipynb":
        forms = {"markdown": "{}", "code": "```python\n{}\n```"}
        cells = json.loads(text)["cells"]
        return "\n\n".join(forms[c["cell_type"]].format("".join(c["source"])) for c in cells)
    return f"{title}`````{path.suffix.lstrip('.')}\n{text}`````\n"
