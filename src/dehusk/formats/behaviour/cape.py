"""Read CAPE's JSON reports. Detections, scores, YARA matches and extracted configurations are never decoded."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any

from msgspec import Struct

from dehusk.core.errors import InputError
from dehusk.formats.behaviour.report import Hashes, Report, build_column_names, extract_digests, read_json
from dehusk.formats.behaviour.signature_names import is_possible_detection

MAX_ENTRIES = 100_000  # read from each list
MAX_ENTRY_LENGTH = 1000  # characters read from each entry
# Windows resolves these domains in every run, so they describe the sandbox image and not the sample.
_BACKGROUND_DOMAIN_PATTERN = re.compile(
    r"(?:.*\.)?(?:(?:microsoft|windows|windowsupdate|msftncsi|msftconnecttest|bing|msn|live|digicert)\.com"
    r"|(?:in-addr|ip6)\.arpa|local|lan|localdomain)|[^.]*|.*\.[^.]*_[^.]*",
    re.IGNORECASE,
)
# Substitutions that remove the run-specific and machine-specific parts of paths, registry keys and names.
_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^\\\?\?\\", ""),
        (r"%(?:windir|systemroot)%|^\\systemroot(?=\\)", r"c:\\windows"),
        (r"%systemdrive%", "c:"),
        (r"%comspec%", r"c:\\windows\\system32\\cmd.exe"),
        (r"^(?:hkey_local_machine|\\registry\\machine)", "hklm"),
        (r"^(?:hkey_current_user|(?:hkey_users|\\registry\\user)\\s-1-5-21[\d-]+)", "hkcu"),
        (r"\\wow6432node", ""),
        (r"\\controlset\d+", r"\\currentcontrolset"),
        (r"(:\\(?:users|documents and settings)\\)[^\\]+", r"\1<user>"),
        (r"s-1-5-21[\d-]+", "<sid>"),
        (r"[0-9a-f]{16,}", "<hex>"),
        (r"(?<![0-9a-f{-])\d{4,}(?![0-9a-f}-])", "<n>"),
    )
]
# A DLL or script runs in a system host process, whose name must not be masked as the sample's.
_SYSTEM_PATH_PATTERN = re.compile(r"\w:\\windows\\(?:sys(?:tem32|wow64|native)\\|microsoft\.net\\|explorer\.exe)")
_HOST_PROGRAMS = {"cmd", "cscript", "msiexec", "mshta", "powershell", "regsvr32", "rundll32", "wscript"}
_PROGRAM_PATTERN = re.compile(r'\s*(?:"([^"]+)"|(.+?\.(?:exe|com|bat|cmd))\b|(\S+))')

Entries = list[Any] | None  # expected to hold strings; other items are skipped


class _ApiCall(Struct, gc=False):
    api: str | None = None


class _ApiSummary(Struct):
    name: str | None = None


class _Process(Struct):
    process_name: str | None = None
    module_path: str | None = None
    calls: list[_ApiCall] | None = None


class _ProcessTreeNode(Struct):
    name: str | None = None
    module_path: str | None = None


class _Summary(Struct):
    api_calls: list[_ApiSummary] | None = None  # reduced reports have this instead of individual calls
    resolved_apis: Entries = None
    read_files: Entries = None
    write_files: Entries = None
    delete_files: Entries = None
    read_keys: Entries = None
    write_keys: Entries = None
    delete_keys: Entries = None
    executed_commands: Entries = None
    mutexes: Entries = None
    created_services: Entries = None
    started_services: Entries = None


class _Behaviour(Struct):
    processes: list[_Process] | None = None
    processtree: list[_ProcessTreeNode] | None = None
    summary: _Summary | None = None


class _Signature(Struct):
    name: str = ""
    families: Any = None
    categories: Entries = None


class _NetworkEvent(Struct):
    domain: str | None = None
    request: str | None = None
    dport: int | str | None = None


class _Network(Struct):
    domains: list[_NetworkEvent | str] | None = None
    dns: list[_NetworkEvent | str] | None = None
    tcp: list[_NetworkEvent | str] | None = None


class _File(Hashes):
    name: str | list[str] | None = None


class _Target(Struct):
    file: _File | None = None


class _Info(Struct):
    version: str | float | None = None


class _Report(Struct):
    target: _Target | None = None
    info: _Info | None = None
    behavior: _Behaviour | None = None
    signatures: list[_Signature] | None = None
    network: _Network | None = None


def read_cape(path: Path) -> Report:
    """Read the CAPE report at `path`. Raises `InputError` if it is malformed or records no execution."""
    report = read_json(path, _Report)
    if report.behavior is None and not report.signatures:
        raise InputError("it has neither `behavior` nor `signatures`, so it is not a CAPE report")
    file = report.target.file if report.target else None
    digests, behaviour = extract_digests(file, path.name), report.behavior or _Behaviour()
    processes, summary = behaviour.processes or [], behaviour.summary or _Summary()
    submitted_names = (file.name if file else None) or []
    sample_names = [submitted_names] if isinstance(submitted_names, str) else submitted_names[:8]
    # The default lite.json has the process tree but not the processes.
    roots = [(process.process_name, process.module_path) for process in processes[:1]]
    roots = roots or [(node.name, node.module_path) for node in (behaviour.processtree or [])[:1]]
    sample_names += [name or "" for name, module_path in roots if not _is_system_program(name, module_path)]
    observed = [
        name
        for kind, values in _iter_actions(processes, summary, sample_names)
        for name in build_column_names(f"cape_{kind}", values)
    ]
    if report.behavior is not None and not roots and not observed:
        raise InputError("nothing ran in the sandbox, so it records no behaviour")
    network = report.network or _Network()
    dns_events = [*(network.domains or ()), *(network.dns or ())]
    domains = (entry if isinstance(entry, str) else entry.domain or entry.request or "" for entry in dns_events)
    observed += build_column_names(
        "cape_domain", (name for name in domains if not _BACKGROUND_DOMAIN_PATTERN.fullmatch(name[:MAX_ENTRY_LENGTH]))
    )
    ports = (str(entry.dport) for entry in network.tcp or () if not isinstance(entry, str) and entry.dport)
    observed += build_column_names("cape_port", ports)
    excluded: list[str] = []
    for signature in islice(report.signatures or (), MAX_ENTRIES):
        for name in build_column_names("cape_signature", [signature.name]):
            is_excluded = is_possible_detection(name, bool(signature.families), signature.categories or ())
            (excluded if is_excluded else observed).append(name)
    return Report("CAPE", str(report.info.version or "") if report.info else "", digests, observed, excluded)


def _is_system_program(name: str | None, module_path: str | None) -> bool:
    if not module_path:
        return (name or "").lower().removesuffix(".exe") in _HOST_PROGRAMS
    return bool(_SYSTEM_PATH_PATTERN.match(_normalise_text(module_path[:MAX_ENTRY_LENGTH].lower())))


def _normalise_text(lowered: str) -> str:
    for pattern, replacement in _SUBSTITUTIONS:
        lowered = pattern.sub(replacement, lowered)
    return lowered


def _iter_actions(
    processes: list[_Process], summary: _Summary, sample_names: list[str]
) -> Iterator[tuple[str, Iterable[str]]]:
    """Yield each kind of action with its normalised targets.

    `sample_names` are masked, because a submitted file name often leaks the sample's source and therefore its label.
    """
    stems = {PureWindowsPath(name[:MAX_ENTRY_LENGTH].lower()).stem for name in sample_names} - {""}
    alternatives = "|".join(map(re.escape, sorted(stems, key=len, reverse=True)))
    sample_pattern = re.compile(rf"(?<![a-z0-9])(?:{alternatives})(?![a-z0-9])" if stems else r"(?!)")

    def normalise_entries(entries: Entries) -> Iterator[str]:
        for entry in islice(entries or (), MAX_ENTRIES):
            if isinstance(entry, str):
                yield _normalise_text(sample_pattern.sub("<sample>", entry[:MAX_ENTRY_LENGTH].lower()))

    api_names = dict.fromkeys(call.api or "" for process in processes for call in process.calls or ())
    api_names |= dict.fromkeys(call.name or "" for call in summary.api_calls or ())
    # Names such as __anomaly__ are events of the sandbox monitor, not API calls.
    yield "api", (name for name in api_names if not name.startswith("__"))
    yield "resolved", map(_parse_function_name, normalise_entries(summary.resolved_apis))
    yield "file_read", map(_mask_file_stem, normalise_entries(summary.read_files))
    yield "file_written", map(_mask_file_stem, normalise_entries(summary.write_files))
    yield "file_deleted", map(_mask_file_stem, normalise_entries(summary.delete_files))
    yield "key_read", map(_get_parent_key, normalise_entries(summary.read_keys))
    yield "key_written", map(_get_parent_key, normalise_entries(summary.write_keys))
    yield "key_deleted", map(_get_parent_key, normalise_entries(summary.delete_keys))
    yield "command", map(_parse_program_name, normalise_entries(summary.executed_commands))
    yield "mutex", normalise_entries(summary.mutexes)
    yield "service_created", normalise_entries(summary.created_services)
    yield "service_started", normalise_entries(summary.started_services)


def _parse_function_name(resolved: str) -> str:
    """Return `Name` from `library.dll.Name` or `library.dll!Name`. An ordinal keeps its library as a prefix."""
    library, _, name = resolved.replace("!", ".").rpartition(".")
    return library.removesuffix(".dll") + name if name.startswith("#") else name


def _mask_file_stem(path: str) -> str:
    """Return `path` with its stem replaced by `*`, because file names are often random."""
    directory, _, name = path.rpartition("\\")
    return f"{directory}\\*" + (f".{name.rpartition('.')[2]}" if "." in name else "")


def _get_parent_key(key: str) -> str:
    return key.rpartition("\\")[0] or key


def _parse_program_name(command: str) -> str:
    match = _PROGRAM_PATTERN.match(command)
    return (match[match.lastindex or 0] if match else "").rpartition("\\")[2].removesuffix(".exe")
