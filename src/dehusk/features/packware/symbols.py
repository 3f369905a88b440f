"""Definitions of the import, DLL and export features."""

from collections.abc import Callable, Iterator

from dehusk.core.feature import Family, Feature
from dehusk.pe.image import Image
from dehusk.pe.imports import Import

Occurrence = tuple[str, int, int]  # the token, and its file offset and length
SymbolReader = Callable[[Image], Iterator[Occurrence]]


def normalise_dll_name(name: str) -> str:
    """Return `name` in lower case with a ".dll" suffix, as packware names its DLL columns."""
    return name.lower().removesuffix(".dll") + ".dll"


def locate_import(image: Image, entry: Import) -> tuple[int, int]:
    """Return the (offset, length) of the name of `entry`, or of its thunk if it is imported by ordinal."""
    if entry.name and entry.name_offset is not None:
        return entry.name_offset, len(entry.name)
    return entry.thunk_offset, image.address_bytes  # a well-known ordinal: the file holds only the number


def iterate_imports(image: Image) -> Iterator[Occurrence]:
    return ((entry.name.lower(), *locate_import(image, entry)) for entry in image.imports if entry.name)


def iterate_qualified_imports(image: Image) -> Iterator[Occurrence]:
    named = ((entry, entry.name.lower()) for entry in image.imports if entry.name)
    return ((f"{normalise_dll_name(entry.dll)}:{name}", *locate_import(image, entry)) for entry, name in named)


def iterate_dlls(image: Image) -> Iterator[Occurrence]:
    return ((normalise_dll_name(library.name), library.name_offset, len(library.name)) for library in image.libraries)


def iterate_exports(image: Image) -> Iterator[Occurrence]:
    return ((export.name.lower(), export.name_offset, len(export.name)) for export in image.exports)


def resolve_symbol(feature: Feature) -> tuple[SymbolReader, str] | None:
    """Return the reader of the symbols of `feature`'s family, and the token to search for.

    Returns None for a hash bucket and for any other family.
    """
    if not feature.token or feature.detail:
        return None
    if feature.family == Family.IMPORT and feature.location:
        return iterate_qualified_imports, f"{normalise_dll_name(feature.location)}:{feature.token}"
    if feature.family == Family.DLL and "." in feature.token:
        return iterate_dlls, normalise_dll_name(feature.token)
    reader = {Family.IMPORT: iterate_imports, Family.EXPORT: iterate_exports}.get(feature.family)
    return (reader, feature.token) if reader else None
