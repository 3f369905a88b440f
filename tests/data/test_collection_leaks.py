import numpy as np
import pandas as pd
import pytest

import dehusk
from dehusk.evaluation.dataset_statistics import build_dataset_alerts

RNG = np.random.default_rng(0)
LABELS = np.arange(400) % 2
IS_ACTIVE = RNG.random(400) < 0.4
SID = "S-1-5-21-111111111-222222222-333333333"


def load_flags(columns, **options):
    flags = {name: values if values.dtype.kind == "U" else values.astype(int) for name, values in columns.items()}
    return dehusk.load(pd.DataFrame({"SizeOfCode": RNG.random(400), **flags, "label": LABELS}), **options)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (rf"REG:READ:HKEY_USERS\{SID}-1001\Software", "account SID"),
        (r"cape_key_read:hkcu\mountpoints2\cpc\volume\{12345678-1234-11ef-9840-806e6f6e6963}", "volume GUID"),
        (r"REG:READ:HKLM\Tcpip\Parameters\Interfaces\{12345678-1234-4E2E-BC0E-3B43DE6B671F}", "network adapter GUID"),
        (r"FILE:OPENED:\\DESKTOP-AB12CD3\pipe", "host name"),
        (r"FILE:OPENED:C:\Users\analyst\AppData", "user name"),
    ],
)
def test_load_excludes_machine_identifier_of_one_class(name, kind):
    dataset = load_flags({name: IS_ACTIVE & (LABELS == 0)})
    assert dataset.feature_names == ["SizeOfCode"]
    assert kind in dataset.left_out[name]
    assert build_dataset_alerts(dataset, None)[0].startswith("Collection leak")
    assert name in load_flags({name: IS_ACTIVE & (LABELS == 0)}, keep=name).kept_leaks


def test_load_keeps_class_specific_activity_on_shared_machine():
    columns = {
        rf"REG:WRITTEN:HKU\{SID}-500\Run": IS_ACTIVE & (LABELS == 1),
        rf"REG:READ:HKU\{SID}-500\Explorer": RNG.random(400) < 0.8,
        r"FILE:CREATED:c:\users\administrator\desktop\readme.txt": IS_ACTIVE & (LABELS == 1),
        r"FILE:CREATED:c:\users\public\a": IS_ACTIVE & (LABELS == 0),
        r"string_b'c:\\users\\author\\a.pdb'": IS_ACTIVE & (LABELS == 1),
        "SYSTEM:GUID:{000214f9-0000-0000-c000-000000000046}": IS_ACTIVE & (LABELS == 1),
    }
    assert load_flags(columns).feature_names == ["SizeOfCode", *columns]


def test_load_excludes_generic_user_names_that_differ_by_class():
    columns = {
        rf"FILE:READ:c:\users\{user}\a": IS_ACTIVE & (label == LABELS) for label, user in enumerate(("admin", "user"))
    }
    assert load_flags(columns).feature_names == ["SizeOfCode"]


def test_load_excludes_host_column_only_if_it_differs_by_class():
    skewed = np.where(LABELS ^ (RNG.random(400) < 0.1), "vm1", "vm2")
    assert "machine name" in load_flags({"hostname": skewed}).left_out["hostname"]
    assert not load_flags({"hostname": RNG.permutation(skewed)}).collection_leaks


def test_mlran_alert_names_sandbox_accounts(shared):
    dataset = dehusk.load(shared / "data/mlran/mlran.csv.gz", label="sample_type")
    accounts = {leak.identifier[:18]: leak[3:] for leak in dataset.collection_leaks if leak.kind == "account SID"}
    assert (accounts["S-1-5-21-411418143"][1], accounts["S-1-5-21-349486357"][0]) == (0, 0)
    assert not [name for name in dataset.feature_names if "S-1-5-21" in name or "Volume\\{" in name]
    assert "S-1-5-21-4114181432" in build_dataset_alerts(dataset, None)[0]
