"""A small synthetic table whose columns have known meanings, and scoring functions that read only some of them."""

import numpy as np
import pandas as pd

OID = bytes.fromhex("06082b06010505070303")  # the code-signing key purpose
CERTIFICATE = [f"ngram_{OID[start : start + 6]!r}" for start in range(4)]
CAPABILITIES = ["imp_createremotethread", "imp_writeprocessmemory", "imp_getasynckeystate", "imp_urldownloadtofilew"]
TOOLCHAIN = ["imp__initterm", "string_b'__CxxFrameHandler3'"]
ENTROPY = "pesection_1_entropy"
UNKNOWN_NGRAM = "ngram_b'\\x9e\\xd3\\x17\\xc8\\xf1\\xa6'"


def make_planted_table(row_count=1200, seed=0):
    """Return a table in which most benign rows are signed, malicious rows import more, and packing is random."""
    rng = np.random.default_rng(seed)
    label, packed = rng.random((2, row_count)) < 0.5
    signed = rng.random(row_count) < np.where(label, 0.08, 0.9)
    columns = {"label": label, "packed": packed}
    columns |= {name: signed ^ (rng.random(row_count) < 0.01) for name in CERTIFICATE}
    columns |= {name: rng.random(row_count) < np.where(label, 0.55, 0.15) for name in CAPABILITIES}
    columns |= {name: rng.random(row_count) < 0.4 for name in (*TOOLCHAIN, UNKNOWN_NGRAM)}
    table = pd.DataFrame(columns).astype(np.int64)
    return table.assign(**{ENTROPY: rng.normal(5.5 + 2 * packed, 0.3), "CheckSum": rng.integers(0, 2**32, row_count)})


def score_by_certificate(rows):
    return 1 - rows[CERTIFICATE].mean(axis=1)


def score_by_capabilities(rows):
    return 1 / (1 + np.exp(3 - 2 * rows[CAPABILITIES].sum(axis=1)))
