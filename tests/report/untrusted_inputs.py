"""Small datasets whose names would be interpreted as markup by an output format that does not escape them."""

import csv

import numpy as np
import pandas as pd

from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec

HTML = '</script></template><img src=x onerror="window.ran=1">\'&lt;'
TERMINAL = "\x1b[2J[/bold][red]two\nlines\u202e"
LATEX = r"\input{x}$^&%#_~\end{tabular}"
MARKDOWN = "=1+1|`a` **b** [c](d) @someone"
NAMES = (HTML, TERMINAL, LATEX, MARKDOWN)
BEHAVIOUR = "imp_createremotethread"
CERTIFICATE = "ngram_b'\\x06\\x03U\\x04\\x0b\\x13'"
TABLE_NAME = "<i>$t_1$|&[red]"
SAMPLE_TEXT = "<img src=x onerror=window.ran=1>"
SECRET = "private-to-file"


def write_table(directory):
    """Any one of six columns makes a row malicious, so a tree splits on all of them."""
    rng = np.random.default_rng(0)
    rows = 1500
    causes = {name: rng.random(rows) < 0.11 for name in (*NAMES, BEHAVIOUR, CERTIFICATE)}
    label = np.any(list(causes.values()), axis=0)
    packed = rng.random(rows) < np.where(label, 0.7, 0.3)
    others = {"label": label, "packed": packed, "sectionsMaxEntropy": np.where(packed, 7, 5) + rng.random(rows)}
    path = directory / f"{TABLE_NAME}.parquet"
    pd.DataFrame(causes | others).to_parquet(path)
    return path


def write_files(directory):
    """Write inert files. The classes differ in the prefix of one string, whose suffix is unique to each file."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    rows = [("path", "label")]
    for number in range(120):
        start = rng.choice(
            ["ZQXJVK", "WYFPGB", "HMDCLR", "TNSUEO"], p=[1, 0, 0, 0] if number % 2 else [0, 0.4, 0.3, 0.3]
        )
        name = f"<b>{SECRET}{number}.exe"
        text = f"{start}{number:03} {SAMPLE_TEXT} {SECRET}"
        (directory / name).write_bytes(build_pe(PeSpec(strings=[text], seed=number)))
        rows.append((name, number % 2))
    (directory / f"{SECRET}.txt").write_text("no program")
    with (directory / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows([*rows, (f"{SECRET}.txt", 0)])
    return directory / "manifest.csv"
