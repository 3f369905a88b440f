"""Read a study's TOML configuration file, and write the one that reproduces a result."""

import difflib
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from dehusk.core.errors import InputError
from dehusk.core.toml_files import read_toml
from dehusk.data.loading import ROLE_OPTIONS
from dehusk.experiments.settings import DataEntry, StudySettings
from dehusk.schema.base import Document

PATH_KEYS = ("path", "files", "verdicts", "rules", "exclude", "cape", "capa")


class _ConfigTables(Document):
    """The keys of the file that are not options."""

    data: tuple[DataEntry, ...] = ()
    digests: dict[str, str] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class StudyConfig:
    """The validated contents of a configuration file."""

    file_name: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    data: Sequence[DataEntry] = ()
    digests: Mapping[str, str] = field(default_factory=dict)  # from `StudySettings.compute_file_digests`
    versions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read_file(cls, source: str | os.PathLike[str] | None) -> StudyConfig:
        """Read the TOML file `source`; None gives an empty configuration. An InputError names the invalid key."""
        if source is None:
            return cls()
        path = Path(source).expanduser()
        options = _resolve_paths(read_toml(path), path.parent)
        table_values = {key: options.pop(key) for key in _ConfigTables.model_fields if key in options}
        tables = _validate_table(_ConfigTables, table_values, path.name)
        roles = {key: value for key, value in options.items() if key in ROLE_OPTIONS}
        _validate_table(DataEntry, roles, path.name)
        _validate_table(StudySettings, {key: value for key, value in options.items() if key not in roles}, path.name)
        return cls(path.name, options, tables.data, tables.digests, tables.versions)

    def check_digests(self, settings: StudySettings) -> None:
        """Raise InputError if a file that `settings` names has a different digest from the recorded one."""
        for option, digest in settings.compute_file_digests().items():
            if self.digests.get(option, digest) != digest:
                raise InputError(
                    f"The files of --{option} do not match the digest in {self.file_name}. "
                    f"Pass the original files, or remove digests.{option} to use these."
                )


def dump_study_settings(settings: StudySettings, entries: Sequence[DataEntry]) -> dict[str, Any]:
    """Return the settings for a result's provenance. They are also the contents of a valid configuration file."""
    data = [
        entry.model_dump(mode="json") | {key: value.name for key, value in entry if isinstance(value, Path)}
        for entry in entries
    ]
    record = settings.dump_for_provenance() | {"files": None, "features": None}  # both are recorded for each dataset
    record |= {"digests": settings.compute_file_digests(), "data": [_drop_empty_values(entry) for entry in data]}
    return _drop_empty_values(record)


def format_study_config(record: Mapping[str, Any], versions: Mapping[str, str]) -> bytes:
    """Return the TOML file that reproduces a study, from the `record` that `dump_study_settings` returned."""
    import tomli_w

    paths = " ".join(shlex.quote(entry.get("path", "DATA")) for entry in record["data"])
    command = f"dehusk study {paths if paths.isprintable() else 'DATA...'} --config study.toml --out DIR"
    header = f"# To repeat this study, with your own paths to these files:\n#     {command}\n\n"
    return (header + tomli_w.dumps({**record, "versions": versions})).encode()


def _drop_empty_values(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value not in (None, [], {})}


def _resolve_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Resolve each relative path against `directory` if it exists there, and otherwise the working directory."""

    def resolve_value(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_value(item) for item in value]
        if not isinstance(value, str) or "\0" in value:
            return value
        path = Path(value).expanduser()
        return directory / path if (directory / path).exists() else path

    table = table | {key: resolve_value(table[key]) for key in PATH_KEYS if key in table}
    if isinstance(table.get("data"), list):
        entries = (entry if isinstance(entry, dict) else {"path": entry} for entry in table["data"])
        table["data"] = [_resolve_paths(entry, directory) for entry in entries]
    return table


def _validate_table[M: BaseModel](schema: type[M], table: dict[str, Any], file_name: str) -> M:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        details = error.errors()[0]
    key = _format_key(details["loc"])
    if details["type"] != "extra_forbidden":
        message = details["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"{file_name}: {key} is {details['input']!r}: {message}.")
    keys = [*DataEntry.model_fields] if len(details["loc"]) > 1 else [*StudySettings.model_fields, "data"]
    keys = list(dict.fromkeys([*keys, *(role for role in ROLE_OPTIONS if role in DataEntry.model_fields)]))
    matches = difflib.get_close_matches(str(details["loc"][-1]), keys, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"The keys are {', '.join(keys)}."
    raise InputError(f"{file_name}: there is no key {key}. {hint}")


def _format_key(location: Sequence[int | str]) -> str:
    """Format a pydantic error location with 1-based indices: ("data", 0, "label") gives "data[1].label"."""
    segments = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location if part != "*")
    return "".join(segments).lstrip(".")
