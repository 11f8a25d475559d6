"""Build the manual and the vignettes with: sphinx-build -W docs site."""

import os
import shutil
from pathlib import Path

HERE = Path(__file__).parent
# Sphinx reads one source folder.
shutil.rmtree(HERE / "vignettes", ignore_errors=True)
shutil.copytree(HERE.parent / "vignettes", HERE / "vignettes")

# Notebooks show their figures only with the kernel's own backend.
os.environ.pop("MPLBACKEND", None)

project = html_title = "conformal_stats"
extensions = ["myst_nb", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["conf.py"]
html_theme = "furo"
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["site.css"]

myst_enable_extensions = ["colon_fence", "dollarmath"]
myst_heading_anchors = 3
nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode = "force"
nb_execution_timeout = 300
nb_execution_raise_on_error = True
nb_merge_streams = True
# Progress bars have no place on a page.
nb_output_stderr = "remove"

autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False
