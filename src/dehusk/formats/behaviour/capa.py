"""Read capa's JSON results, and the `caps` of EMBER2024 records."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from dehusk.core.errors import InputError
from dehusk.features.report_columns import is_detection_label
from dehusk.formats.behaviour.report import (
    Hashes,
    Report,
    build_column_names,
    decode_json,
    extract_digests,
    open_report,
    read_json,
)
from dehusk.formats.text_encoding import open_as_utf8

MAX_LINE_BYTES = 64 << 20


class _Maec(msgspec.Struct):
    malware_family: str | None = None
    analysis_conclusion: str | None = None


class _RuleMeta(msgspec.Struct):
    namespace: str | None = None
    lib: bool | None = None
    is_subscope_rule: bool | None = None
    maec: _Maec | None = None
    # Before version 4, capa copied the keys of a rule's source verbatim.
    legacy_subscope: bool | None = msgspec.field(default=None, name="capa/subscope-rule")
    legacy_family: str | None = msgspec.field(default=None, name="maec/malware-family")
    legacy_conclusion: str | None = msgspec.field(default=None, name="maec/analysis-conclusion")

    @property
    def is_internal(self) -> bool:
        return bool(self.lib or self.is_subscope_rule or self.legacy_subscope)

    @property
    def is_detection(self) -> bool:
        return bool(self.legacy_family or self.legacy_conclusion or (self.maec or _Maec()) != _Maec())


class _Rule(msgspec.Struct):
    meta: _RuleMeta


class _Meta(msgspec.Struct):
    version: str = ""
    flavor: str = "static"
    sample: Hashes | None = None


class _Capability(msgspec.Struct, rename="pascal"):
    capability: str
    namespace: str | None = None


class _Result(Hashes):
    meta: _Meta | None = None
    rules: dict[str, _Rule] | None = None
    caps: list[_Capability] | None = None


def read_capa(path: Path) -> Report:
    """Read one capa result or EMBER2024 record from the JSON file at `path`."""
    return _build_report(read_json(path, _Result), path.name)


def read_capa_lines(path: Path) -> Iterator[Report | str]:
    """Yield, for each non-blank line of the JSONL file at `path`, its report or an error message."""
    with open_report(path) as content, open_as_utf8(content) as file:
        while line := file.readline(MAX_LINE_BYTES + 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(
                    f"it has a line longer than {MAX_LINE_BYTES >> 20} MiB, and the lines from there on were not read"
                )
            if not line.isspace():
                try:
                    yield _build_report(decode_json(line, _Result))
                except InputError as error:
                    yield str(error)


def _build_report(result: _Result, file_name: str = "") -> Report:
    if result.meta is not None and result.rules is not None:
        is_dynamic, version = result.meta.flavor == "dynamic", result.meta.version
        digests = extract_digests(result.meta.sample, file_name)
        rules = {name: rule.meta for name, rule in result.rules.items()}
    elif result.caps:
        is_dynamic, version, digests = False, "EMBER2024", extract_digests(result)
        rules = {entry.capability: _RuleMeta(entry.namespace) for entry in result.caps}
    elif result.sha256:
        raise InputError("its `caps` are empty or absent, which does not show that capa ran")
    else:
        raise InputError("it is neither a capa result (`capa --json`) nor an EMBER2024 record")
    rules = {name: meta for name, meta in rules.items() if not meta.is_internal}
    prefix = "capa_dynamic" if is_dynamic else "capa"
    matches = [(f"{meta.namespace or ''}:{name}", meta) for name, meta in rules.items()]
    names = build_column_names(prefix, (name for name, _ in matches))
    detections = build_column_names(prefix, (name for name, meta in matches if meta.is_detection))
    excluded = {*detections, *filter(is_detection_label, names)}
    observed = [name for name in names if name not in excluded]
    return Report("dynamic capa" if is_dynamic else "capa", version, digests, observed, sorted(excluded))
