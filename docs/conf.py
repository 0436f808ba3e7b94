"""The site: ``sphinx-build -W docs build/html``. It needs the ``docs`` extra, and no network."""

import re

import ftorch_dask

project = "ftorch_dask"
release = ftorch_dask.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3  # so that links to sections are the same as in the repository
smartquotes_action = "D"  # dashes only: quoted text is mostly Python strings
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types
napoleon_google_docstring = False
napoleon_use_param = False
napoleon_use_rtype = False
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False


def add_root_files(app, page, source):
    """Put the README and the changelog on their pages, with links made relative to docs/."""
    if name := {"index": "README.md", "changelog": "CHANGELOG.md"}.get(page):
        file = app.srcdir.parent / name
        app.env.note_dependency(file)
        text = re.sub(r"\]\((?!http|#)", "](../", file.read_text(encoding="utf-8"))
        source[0] = text.replace("](../docs/", "](") + "\n" + source[0]
    source[0] = source[0].replace("](../CHANGELOG.md", "](changelog.md")


def escape_shapes(app, what, name, obj, options, lines):
    """Keep the star in a shape such as (batch, *dims) from starting emphasis."""
    lines[:] = [
        line
        if line.lstrip().startswith((">>>", "..."))
        else re.sub(r"(?<=[ (])\*(?=\w+\b(?!\*))", r"\\*", line)
        for line in lines
    ]


def setup(app):
    app.connect("source-read", add_root_files)
    app.connect("autodoc-process-docstring", escape_shapes, priority=400)  # before napoleon
