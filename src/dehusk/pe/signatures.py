"""Signatures of compilers, wrappers and runtimes: the built-in ones, preceded by those in the user's files."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dehusk.core.errors import InputError
from dehusk.core.toml_files import read_packaged_toml, read_toml
from dehusk.pe.image import CERTIFICATE_TABLE, RESOURCE_TABLE, Image
from dehusk.pe.rich import read_rich_header

SIGNATURES_VARIABLE = "DEHUSK_SIGNATURES"
COMPILER, PACKER, PROTECTOR, INSTALLER, BUNDLER = KINDS = "compiler", "packer", "protector", "installer", "bundler"
RUNTIME = "runtime"
MARKER_SEARCH_BYTES, STUB_SEARCH_BYTES = 0x500, 0x40
OVERLAY_SEARCH_BYTES = 0x1000  # at each end of the overlay

# The type of each field; [str] is a list of strings.
_CONDITION_TYPES: dict[str, Any] = {
    "dotnet": bool,
    "rich_header": bool,
    "linker_versions": [int],
    "sections": [str],
    "markers": [str],
    "stubs": [str],
    "libraries": [str],
    "overlay": [str],
    "resources": [str],
    "strings": [str],  # last, because it is the slowest to test
}
_SIGNATURE_TYPES: dict[str, Any] = {"name": str, "match": [dict]}
_RUNTIME_TYPES: dict[str, Any] = {
    "name": str,
    "compiler": str,
    "interleaved": bool,
    "required_imports": [str],
    "imports": str,
    "libraries": [str],
}
_HEX_PATTERN = re.compile(r"(?:[0-9a-fA-F]{2}|\?\?)(?: (?:[0-9a-fA-F]{2}|\?\?))*")


class Signature(NamedTuple):
    name: str
    kind: str  # one of KINDS
    alternatives: tuple[Mapping[str, Any], ...]  # a file matches if it meets every condition of one


class Runtime(NamedTuple):
    """A language runtime or support library that a toolchain links into programs."""

    name: str
    required_imports: tuple[frozenset[str], ...]  # it is linked if a file imports all of one set
    imports: frozenset[str]  # every function that its code may call, `required_imports` included
    libraries: tuple[str, ...]  # lower-case prefixes of the DLLs that implement it
    compiler: str | None  # it is also linked into every file of this compiler
    interleaved: bool  # whether the link order fails to separate its code from the program's


class _Catalogue(NamedTuple):
    signatures: tuple[Signature, ...]
    runtimes: tuple[Runtime, ...]
    digest: str


def load_signatures(*kinds: str) -> list[Signature]:
    """Return the signatures of `kinds`, in order of precedence. Raises InputError for a malformed user file."""
    return [signature for signature in _load_current_catalogue().signatures if signature.kind in kinds]


def load_runtimes() -> tuple[Runtime, ...]:
    return _load_current_catalogue().runtimes


def get_signatures_digest() -> str:
    """Return a hash of all signatures, for cache keys. Raises InputError for a malformed user file."""
    return _load_current_catalogue().digest


@dataclass(frozen=True)
class SignatureMatcher:
    """Tests signatures against one file, reading each part of it at most once."""

    image: Image

    def find_name(self, *kinds: str, select: Callable[[Mapping[str, Any]], bool] = bool) -> str | None:
        """Return the name of the first signature of `kinds` that matches by an alternative that `select` accepts."""
        for signature in load_signatures(*kinds):
            for conditions in filter(select, signature.alternatives):
                if all(self._is_condition_met(key, value) for key, value in conditions.items()):
                    return signature.name
        return None

    def _is_condition_met(self, key: str, value: Any) -> bool:
        image = self.image
        match key:
            case "dotnet":
                return image.is_dotnet == value
            case "rich_header":
                return self._has_rich_header == value
            case "linker_versions":
                return image.pe.OPTIONAL_HEADER.MajorLinkerVersion in value
            case "sections":
                return any(section.name in value for section in image.sections)
            case "markers":
                return any(image.data.find(text, 0, MARKER_SEARCH_BYTES) >= 0 for text in value)
            case "stubs":
                return any(pattern.search(self._entry_code) for pattern in value)
            case "libraries":
                return any(library.name.lower().startswith(value) for library in image.libraries)
            case "resources":
                return not self._resource_names.isdisjoint(value)
            case _:
                spans = self._overlay_spans if key == "overlay" else self._data_spans
                return any(image.data.find(text, *span) >= 0 for text in value for span in spans)

    @cached_property
    def _has_rich_header(self) -> bool:
        return read_rich_header(self.image) is not None

    @cached_property
    def _entry_code(self) -> bytes:
        offset = self.image.rva_to_offset(self.image.entry_rva) if self.image.entry_rva else None
        return b"" if offset is None else self.image.data[offset : offset + STUB_SEARCH_BYTES]

    @cached_property
    def _resource_names(self) -> set[str]:
        return {str(name) for resource in self.image.resources for name in (resource.type, resource.name)}

    @cached_property
    def _data_spans(self) -> list[tuple[int, int]]:
        """The sections that hold the program's constants. Resources and the overlay may hold another program."""
        table = self.image.get_directory(RESOURCE_TABLE)
        resource_section = table and self.image.find_section(table.rva)
        return [
            (section.offset, section.offset + section.size)
            for section in self.image.sections
            if not section.is_executable and section is not resource_section
        ]

    @cached_property
    def _overlay_spans(self) -> list[tuple[int, int]]:
        image = self.image
        start = max((section.offset + section.size for section in image.sections if section.size), default=0)
        table = image.get_directory(CERTIFICATE_TABLE)
        stop = table.offset if table and table.offset >= start else len(image.data)
        return [(start, min(start + OVERLAY_SEARCH_BYTES, stop)), (max(stop - OVERLAY_SEARCH_BYTES, start), stop)]


def _load_current_catalogue() -> _Catalogue:
    return _load_catalogue(os.environ.get(SIGNATURES_VARIABLE, ""))


@cache
def _load_catalogue(user_paths: str) -> _Catalogue:
    documents = [(Path(path).name, read_toml(Path(path))) for path in user_paths.split(os.pathsep) if path]
    documents.append(("signatures.toml", read_packaged_toml("pe/signatures.toml")))
    signatures, runtimes = [], []
    for file_name, document in documents:
        for kind, entry, location in _iter_entries(document, file_name):
            if kind == RUNTIME:
                runtimes.append(_parse_runtime(entry, location))
            else:
                signatures.append(_parse_signature(entry, kind, location))
    return _Catalogue(tuple(signatures), tuple(runtimes), hashlib.sha256(repr(documents).encode()).hexdigest()[:16])


def _iter_entries(document: dict[str, Any], file_name: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the kind and fields of each entry, and its location for error messages."""
    _validate_fields(document, dict.fromkeys((*KINDS, RUNTIME), [dict]), file_name)  # noqa: RUF024
    for kind, entries in document.items():
        for number, entry in enumerate(entries, 1):
            yield kind, entry, f"{file_name}, [[{kind}]] entry {number}"


def _parse_signature(entry: dict[str, Any], kind: str, location: str) -> Signature:
    _validate_fields(entry, _SIGNATURE_TYPES, location, required=("name", "match"))
    alternatives = []
    for conditions in entry["match"]:
        _validate_fields(conditions, _CONDITION_TYPES, location)
        if not conditions:
            raise InputError(f"{location}: an alternative in 'match' has no condition, so it would match every file.")
        keys = [key for key in _CONDITION_TYPES if key in conditions]
        alternatives.append({key: _compile_condition(key, conditions[key], location) for key in keys})
    return Signature(entry["name"], kind, tuple(alternatives))


def _compile_condition(key: str, value: Any, location: str) -> Any:
    if key in ("markers", "overlay", "strings"):
        return tuple(text.encode() for text in value)
    if key == "libraries":
        return tuple(prefix.lower() for prefix in value)
    if key == "stubs":
        if invalid := [stub for stub in value if not _HEX_PATTERN.fullmatch(stub)]:
            raise InputError(f"{location}: the stub {invalid[0]!r} is not hex bytes or '??', separated by spaces.")
        sources = ("".join("." if byte == "??" else rf"\x{byte}" for byte in stub.split()) for stub in value)
        return tuple(re.compile(source.encode(), re.DOTALL) for source in sources)
    return value


def _parse_runtime(entry: dict[str, Any], location: str) -> Runtime:
    _validate_fields(entry, _RUNTIME_TYPES, location, required=("name", "required_imports"))
    required_imports = tuple(frozenset(names.split()) for names in entry["required_imports"])
    return Runtime(
        name=entry["name"],
        required_imports=required_imports,
        imports=frozenset(entry.get("imports", "").split()).union(*required_imports),
        libraries=tuple(prefix.lower() for prefix in entry.get("libraries", ())),
        compiler=entry.get("compiler"),
        interleaved=entry.get("interleaved", False),
    )


def _validate_fields(
    fields: dict[str, Any], types: Mapping[str, Any], location: str, required: tuple[str, ...] = ()
) -> None:
    for key in required:
        if key not in fields:
            raise InputError(f"{location}: the key {key!r} is required.")
    for key, value in fields.items():
        if key not in types:
            raise InputError(f"{location}: unknown key {key!r}. The keys are {', '.join(types)}.")
        is_list = isinstance(types[key], list)
        item_type = types[key][0] if is_list else types[key]
        items = value if isinstance(value, list) else [value]
        has_types = isinstance(value, list) == is_list and all(type(item) is item_type for item in items)
        if not has_types or not items or (item_type is str and not all(item.strip() for item in items)):
            type_name = {str: "non-empty string", dict: "table", int: "integer", bool: "boolean"}[item_type]
            expected = f"a non-empty list of {type_name}s" if is_list else f"a {type_name}"
            raise InputError(f"{location}: {key!r} must be {expected}.")
