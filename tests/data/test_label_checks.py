import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk import InputError
from dehusk.data.manifest import describe_sample_labels, list_samples
from dehusk.evaluation.dataset_statistics import build_dataset_alerts

IS_MALICIOUS = np.arange(60) % 3 > 0
HINT_COLUMNS = {
    "Name": np.where(IS_MALICIOUS, [f"VirusShare_{row:032x}" for row in range(60)], "notepad.exe"),
    "path": np.where(IS_MALICIOUS, "malware-study/x/a.exe", "malware-study/benign/a.exe"),
    "family": np.where(IS_MALICIOUS, "zbot", None),
    "category": np.where(IS_MALICIOUS, "Trojan", "Benign"),
    "positives": np.where(IS_MALICIOUS, 41, 0),
    "detection_ratio": np.where(IS_MALICIOUS, "52/70", "0/68"),
}


def load_columns(columns, **options):
    return dehusk.load(pd.DataFrame({"SizeOfCode": np.arange(60) % 7, **columns}), **options)


@pytest.mark.parametrize("column", HINT_COLUMNS)
def test_contradicted_polarity_requires_malicious_option(column):
    hints = {column: HINT_COLUMNS[column]}
    for inverted in ({"Label": ~IS_MALICIOUS * 1}, {"legitimate": IS_MALICIOUS * 1}):
        with pytest.raises(InputError, match=f"may be inverted: '{column}'.*--malicious"):
            load_columns(hints | inverted)
    assert load_columns(hints | {"Label": ~IS_MALICIOUS * 1}, malicious=0).labels.tolist() == IS_MALICIOUS.tolist()
    assert load_columns(hints | {"Label": IS_MALICIOUS * 1}).labels.tolist() == IS_MALICIOUS.tolist()


def test_polarity_check_ignores_label_noise_and_hints_shared_by_both_classes():
    noisy_labels = IS_MALICIOUS ^ (np.arange(60) < 15)
    assert (
        load_columns({"family": HINT_COLUMNS["family"], "label": noisy_labels * 1}).labels.sum() == noisy_labels.sum()
    )
    rare_labels = (np.arange(60) < 3) * 1
    assert load_columns({"path": "malware/data/a.exe", "family": "product", "label": rare_labels}).labels.sum() == 3


def test_malicious_option_confirms_table_of_false_positives():
    columns = {"positives": 9, "label": 0}
    with pytest.raises(InputError, match="--malicious"):
        load_columns(columns)
    assert not load_columns(columns, malicious=1).labels.any()


def test_manifest_with_contradicted_polarity_requires_malicious_option(tmp_path):
    manifest = tmp_path / "manifest.csv"
    pd.DataFrame({"path": HINT_COLUMNS["Name"], "Label": ~IS_MALICIOUS * 1}).to_csv(manifest, index=False)
    with pytest.raises(InputError, match="may be inverted"):
        list_samples(manifest)
    assert describe_sample_labels(list_samples(manifest, "0")) == (
        "Labels were read from the manifest's column 'Label': '0' as malicious (40 files), '1' as benign (20 files)."
    )


@pytest.mark.parametrize(
    ("malicious", "benign"),
    [
        ("malicious", "non-malicious"),
        ("Malware", "Not Malware"),
        ("infected", "not_infected"),
        ("not benign", "benign"),
    ],
)
def test_load_accepts_negated_label_values(malicious, benign):
    dataset = load_columns({"Label": np.where(IS_MALICIOUS, malicious, benign)})
    assert dataset.labels.tolist() == IS_MALICIOUS.tolist()


def test_dataset_states_label_reading():
    dataset = load_columns({"legitimate": [None, *(~IS_MALICIOUS[1:] * 1)]})
    assert dataset.label_reading == (
        "Labels were read from the column 'legitimate': '0' as malicious (40 rows), '1' as benign (19 rows). "
        "Unlabelled: 1 row."
    )


def test_alert_counts_hashes_with_both_labels():
    hashes = [f"{0xABC + row % 50:064x}" for row in range(60)]
    labels = np.arange(60) % 50 % 2 ^ (np.arange(60) >= 57)
    dataset = load_columns({"sha256": [*hashes[:-1], hashes[-1].upper()], "label": labels})
    assert any(alert.startswith("3 hashes have both labels") for alert in build_dataset_alerts(dataset, None))
