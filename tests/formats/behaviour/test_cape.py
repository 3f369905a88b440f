import gzip

import pytest

from dehusk.core.errors import InputError
from dehusk.formats.behaviour import report
from dehusk.formats.behaviour.cape import read_cape
from tests.formats.behaviour.sample_reports import make_cape_report, make_digest, write_reports


def test_read_cape_masks_run_specific_values(tmp_path):
    document = make_cape_report(
        0,
        name="VirusShare_1.exe",
        write_files=["C:\\Users\\bob\\AppData\\VirusShare_1\\x81.TMP", None],
        write_keys=["HKEY_LOCAL_MACHINE\\SOFTWARE\\WOW6432Node\\Run\\Random"],
        executed_commands=['"C:\\Temp\\VirusShare_1.exe" /C', "C:\\Program Files\\a b\\Tool.exe x", "net stop"],
        mutexes=["Local\\SM0:4228:168", "\x1b[31m\ud800"],
    )
    assert read_cape(write_reports(tmp_path / "a.json", document | {"statistics": float("nan")})).observed_columns[
        1:
    ] == [
        "cape_file_written:c:\\users\\<user>\\appdata\\<sample>\\*.tmp",
        "cape_key_written:hklm\\software\\run",
        "cape_command:<sample>",
        "cape_command:tool",
        "cape_command:net",
        "cape_mutex:local\\sm0:<n>:168",
        "cape_mutex:\\x1b[31m\\ud800",
    ]


def test_read_cape_excludes_monitor_events_and_background_domains(tmp_path):
    resolved = ["kernel32.dll.Sleep", "kernel32.dll!WriteFile", "ws2_32.dll!#111", "shell32.dll.#66"]
    domains = ["crl.microsoft.com", "1.0.0.10.in-addr.arpa", "WPAD", "lab_nat.lab_nat", "notmicrosoft.com"]
    document = make_cape_report(0, ["__anomaly__"], resolved_apis=resolved) | {"network": {"domains": domains}}
    assert read_cape(write_reports(tmp_path / "a.json", document)).observed_columns == [
        *(f"cape_resolved:{name}" for name in ("sleep", "writefile", "ws2_32#111", "shell32#66")),
        "cape_domain:notmicrosoft.com",
    ]


@pytest.mark.parametrize(("directory", "command"), [("Windows\\SysWOW64", "rundll32"), ("Temp", "<sample>")])
def test_read_cape_does_not_mask_system_host_process(tmp_path, directory, command):
    run = make_cape_report(0, name="x.dll", executed_commands=["rundll32.exe other.dll,#1"])
    run["behavior"]["processes"][0] |= {"process_name": "rundll32.exe", "module_path": f"C:\\{directory}\\rundll32.exe"}
    assert f"cape_command:{command}" in read_cape(write_reports(tmp_path / "r.json", run)).observed_columns


def test_read_cape_takes_digest_from_file_name(tmp_path):
    reduced = {"behavior": {"summary": {"api_calls": [{"name": "NtClose", "count": 3}]}}}
    parsed = read_cape(write_reports(tmp_path / f"{make_digest(1)}.json", reduced))
    assert (parsed.digests, parsed.observed_columns) == ([make_digest(1)], ["cape_api:ntclose"])
    with pytest.raises(InputError, match="no sha256"):
        read_cape(write_reports(tmp_path / "report.json", reduced))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"[1]", "unexpected structure"),
        (b'{"behavior": 3}', "unexpected structure"),
        (b'{"x":' + b"[" * 200_000, "not valid JSON"),
        (gzip.compress(b" " * (3 << 20)), "larger than 1 MiB"),
        (gzip.compress(b"{}" * 1000)[:-12], "cannot be read"),
        (b'{"meta": {}}', "not a CAPE report"),
    ],
    ids=range(7),
)
def test_read_cape_rejects_malformed_report(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(report, "MAX_REPORT_BYTES", 1 << 20)
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_cape(tmp_path / "a.json")


def test_read_cape_accepts_quiet_lite_report(tmp_path):
    tree = [{"name": "x.exe", "module_path": "C:\\Temp\\x.exe", "children": [{"name": "y.exe", "children": []}]}]
    lite = make_cape_report(0) | {"behavior": {"processtree": tree, "summary": {"mutexes": []}}}
    assert read_cape(write_reports(tmp_path / "lite.json", lite)).observed_columns == []
    lite["behavior"]["processtree"] = []
    with pytest.raises(InputError, match="nothing ran"):
        read_cape(write_reports(tmp_path / "lite.json", lite))


@pytest.mark.parametrize(
    ("module_path", "command"),
    [
        ("%WINDIR%\\SysWOW64\\rundll32.exe", "rundll32"),
        ("%SystemRoot%\\System32\\rundll32.exe", "rundll32"),
        (None, "rundll32"),
        ("%TEMP%\\rundll32.exe", "<sample>"),
    ],
)
def test_read_cape_expands_windows_directory_variables(tmp_path, module_path, command):
    summary = {"executed_commands": ["rundll32.exe a.dll"], "read_files": ["%windir%\\a.ini", "C:\\Windows\\b.ini"]}
    behaviour = {"processtree": [{"name": "rundll32.exe", "module_path": module_path}], "summary": summary}
    parsed = read_cape(write_reports(tmp_path / "a.json", make_cape_report(0) | {"behavior": behaviour}))
    assert parsed.observed_columns == ["cape_file_read:c:\\windows\\*.ini", f"cape_command:{command}"]


def test_read_cape_joins_signatures_that_name_no_family(tmp_path):
    generic = [
        "ransomware_files",
        "ransomware_extensions",
        "ransomware_message",
        "ransomware_file_modifications",
        "bootkit",
        "ransomware_recyclebin",
        "cryptomining_stratum_command",
        "office_macro_suspicious",
        "prevents_windows_recovery",
        "sysinternals_psexec",
        "tampers_etw",
        "mass_data_encryption",
        "flare_capa_communication",
    ]
    detections = [
        "ransomware_dmalocker",
        "ransomware_radamant",
        "bot_drive",
        "rat_spynet",
        "banker_zeus_url",
        "cerber_behavior",
        "trickbot_task_delete",
        "lokibot_mutexes",
        "flare_capa_malwarefamily",
        "binary_yara",
        "antivirus_virustotal",
        "cryptowall_behavior",
        "warzonerat_files",
        "nemty_note",
    ]
    signatures = [{"name": name, "families": []} for name in generic + detections]
    signatures[0]["families"] = ["Locky"]  # added at run time, for the ransom note that matched
    parsed = read_cape(write_reports(tmp_path / "a.json", make_cape_report(0, [], signatures)))
    assert parsed.observed_columns == [f"cape_signature:{name}" for name in generic]
    assert parsed.excluded_columns == [f"cape_signature:{name}" for name in detections]
