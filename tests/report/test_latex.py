import re
import shutil
import subprocess

import pytest

from dehusk.report.latex import escape_latex
from tests.report.untrusted_inputs import LATEX

EXPECTED_COMMANDS = {
    "usepackage",
    "begin",
    "end",
    "centering",
    "caption",
    "resizebox",
    "ifdim",
    "width",
    "linewidth",
    "else",
    "fi",
}
EXPECTED_COMMANDS |= {"toprule", "midrule", "bottomrule", "cmidrule", "multicolumn", "smallskip", "texttt", "char"}
EXPECTED_COMMANDS |= {f"text{name}" for name in ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar")}


def test_escape_latex_escapes_special_characters():
    assert escape_latex(LATEX) == (
        r"\textbackslash{}input\{x\}\$\textasciicircum{}\&\%\#\_\textasciitilde{}\textbackslash{}end\{tabular\}"
    )
    assert escape_latex("é\n") == r"\textbackslash{}xe9\textbackslash{}n"


def test_study_tables_contain_only_expected_commands(get_result_directory):
    text = "".join(path.read_text("ascii") for path in (get_result_directory("study") / "tables").glob("*.tex"))
    assert escape_latex(LATEX) in text
    assert set(re.findall(r"\\([A-Za-z]+)", text)) <= EXPECTED_COMMANDS


def test_study_tables_compile(get_result_directory, tmp_path):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], check=False).returncode:
        pytest.skip("there is no pdflatex with booktabs")
    tables = r"\clearpage".join(
        path.read_text() + "\n" for path in (get_result_directory("study") / "tables").glob("*.tex")
    )
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{tables}\\end{{document}}\n")
    arguments = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    compiled = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert compiled.returncode == 0, compiled.stdout[-1000:]
