"""Sphinx's settings for `make docs`. Its sources are the repository's own Markdown, so links work in both places."""

import importlib
import re
import shutil
from pathlib import Path

import lfp_lightning

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"  # written here at each build, and ignored by git

project = "lfp-lightning"
release = lfp_lightning.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "docs/tutorials/*.md", "docs/reference/*.rst"]
myst_heading_anchors = 4

autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False


def public_modules():
    """Each package or module under lfp_lightning that declares `__all__`."""
    folder = ROOT / "lfp_lightning"
    files = sorted([*folder.glob("*/__init__.py"), *folder.glob("[!_]*.py")])
    names = [file.parent.name if file.stem == "__init__" else file.stem for file in files]
    modules = [importlib.import_module(f"lfp_lightning.{name}") for name in names]
    return [module.__name__ for module in modules if hasattr(module, "__all__")]


def write_reference(app):
    shutil.rmtree(REFERENCE, ignore_errors=True)
    REFERENCE.mkdir()
    for name in public_modules():
        page = f"{name}\n{'=' * len(name)}\n\n.. automodule:: {name}\n   :members:\n"
        (REFERENCE / f"{name}.rst").write_text(page, encoding="utf-8")


def add_navigation(app, page, source):
    """The sidebar is the README's table of pages, so a page that is missing there fails the build."""
    if page == root_doc:
        table = source[0].split("## Manual")[1]
        pages = "\n".join(dict.fromkeys(re.findall(r"\]\(([\w/-]+)\.md\)", table)))
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{pages}\n```\n"
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\n:caption: Reference\n\ndocs/reference/*\n```\n"


def keep_bars(app, what, name, item, options, lines):
    """In a formula |x| is an absolute value, which reStructuredText would take for a substitution."""
    for index, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[index] = re.sub(r"(``.*?``)|\|", lambda found: found[1] or r"\|", line)


def add_index_page(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", keep_bars)
    app.connect("build-finished", add_index_page)
