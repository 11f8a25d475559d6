"""Summaries as LaTeX and Markdown, in which a user's text stays text."""

import shutil
import subprocess

import numpy as np
import pytest
from oracle import simulate

import conformal_stats as cs

AWKWARD = r"[a] 5% & $_#{}^~\input|<b>*`"
DATA = simulate("gaussian", 200, 1).assign(g=np.where(np.arange(200) % 2, AWKWARD, "0"))
SMALL = cs.conformal("y ~ x0", DATA)
TABLE = cs.table({"1e3": SMALL, AWKWARD: SMALL.update(". ~ . + g"), "é": SMALL.update(". ~ x1")})


def test_text_is_escaped_for_latex():
    escaped = (
        r"{[}a{]} 5\% \& \$\_\#\{\}\textasciicircum{}$\sim$\textbackslash{}input$|$$<$b$>${*}\`{}"
    )
    assert TABLE.to_latex("table").count(escaped) == 2
    assert " 1e3 " in TABLE.to_latex("table")


def test_text_is_escaped_for_markdown():
    lines = TABLE.to_markdown("table").splitlines()
    assert r"\[a\] 5% \& \$\_\#{}\^\~\\input\|\<b\>\*\`" in lines[0]
    assert {line.replace(r"\|", "").count("|") for line in lines} == {5}


def test_no_pvalue_reads_zero_and_no_table_is_cut():
    assert "$<$0.0001" in SMALL.summary().to_latex()
    assert "<0.0001" in SMALL.summary().to_markdown()
    many = cs.conformal("y ~ factor(c)", DATA.assign(c=np.arange(200) % 65)).summary()
    assert len(many.to_markdown("coefficients").splitlines()) == 2 + 65
    with pytest.raises(cs.ConformalError, match="'coefficients'"):
        many.to_latex("coefs")


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="LaTeX is not installed")
def test_the_latex_compiles_without_packages(tmp_path):
    body = f"{TABLE.to_latex()}\n\n{SMALL.update('. ~ . + g').summary(detail=True).to_latex()}"
    source = f"\\documentclass{{article}}\\begin{{document}}\n{body}\n\\end{{document}}"
    (tmp_path / "report.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "report.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    assert (tmp_path / "report.pdf").exists()
