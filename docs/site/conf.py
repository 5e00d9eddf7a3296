"""Sphinx's settings for the manual. Its source folder is the repository, so links work in both.

From there: sphinx-build --fail-on-warning --conf-dir docs/site . build/site
"""

project = html_title = "Shardwell"
extensions = ["myst_parser", "sphinxcontrib.mermaid"]
root_doc = "docs/site/contents"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/*.md",
    "docs/site/*.rst",
    "tests/deployment/README.md",
    "tests/simulation/README.md",
]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 4  # as on GitHub
myst_fence_as_directive = ["mermaid"]

html_theme = "furo"
html_extra_path = ["index.html"]
html_show_copyright = html_copy_source = False
