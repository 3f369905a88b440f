"""Identify a file's architecture, compiler, linker, runtime and installer."""

import re

from dehusk.pe.image import AMD64, ARM64, I386, Image, cache_by_image
from dehusk.pe.packing import Packing
from dehusk.pe.rich import read_rich_header
from dehusk.pe.signatures import BUNDLER, COMPILER, INSTALLER, SignatureMatcher, load_runtimes

RICH_HEADER = "Rich header"
PROCESSORS = {I386: "x86", AMD64: "x64", ARM64: "ARM64"}
# Microsoft's linker has kept the major version 14 since Visual Studio 2015.
VISUAL_STUDIO = {
    5: "Visual Studio 97", 6: "Visual Studio 6", 7: "Visual Studio 2002-2003", 8: "Visual Studio 2005",
    9: "Visual Studio 2008", 10: "Visual Studio 2010", 11: "Visual Studio 2012", 12: "Visual Studio 2013",
    14: "Visual Studio 2015 or later",
}  # fmt: skip
LIBRARY_PREFIXES = {"msvbvm": "Visual Basic runtime", "mfc": "MFC"}
COMPILER_LABELS = {"Delphi": "Borland or Delphi", "Go": "Go", "Rust": "Rust", ".NET": ".NET"}
C_LIBRARY_PATTERN = re.compile(r"(msvcr(?:t|\d+))|api-ms-win-crt-|ucrtbase")
UNKNOWN_COMPILER, UNKNOWN_PACKER, SIGNED, NO_WRAPPER = "unknown", "unknown packer", "signed", "none"


@cache_by_image
def identify_compiler(image: Image) -> str:
    """Return the name of the compiler of `image`, or "unknown". In a packed file, only what the packer kept counts."""
    return SignatureMatcher(image).find_name(COMPILER) or UNKNOWN_COMPILER


@cache_by_image
def identify_container(image: Image) -> str | None:
    """Return the name of the installer or bundler whose stub `image` is, or None."""
    return SignatureMatcher(image).find_name(INSTALLER, BUNDLER)


def identify_wrapper(image: Image, packing: Packing, container: str | None) -> str:
    """Return the wrappers of `image`, innermost first and joined by "+", such as "AutoIt+UPX+signed"; or "none"."""
    packer = (packing.packer or UNKNOWN_PACKER) if packing.packed else None
    layers = container, packer, SIGNED if image.is_signed else None
    return "+".join(filter(None, layers)) or NO_WRAPPER


def describe_build(image: Image) -> str:
    """Return the compiler, architecture and linked runtimes of `image`, such as "MinGW x64 with msvcrt"."""
    compiler, import_names = identify_compiler(image), {entry.name for entry in image.imports}
    runtimes = [
        runtime.name
        for runtime in load_runtimes()
        if runtime.compiler != compiler and any(required <= import_names for required in runtime.required_imports)
    ]
    matches = (C_LIBRARY_PATTERN.match(library.name.lower()) for library in image.libraries)
    runtimes += sorted({match[1] or "UCRT" for match in matches if match})
    target = f"{compiler} {PROCESSORS.get(image.machine, 'other processor')}"
    return f"{target} with {' and '.join(runtimes)}" if runtimes else target


def identify_toolchain(image: Image) -> frozenset[str]:
    """Return the labels that apply to `image`, such as "x64", "Rich header" or "GNU linker"."""
    linker_version, compiler = image.pe.OPTIONAL_HEADER.MajorLinkerVersion, identify_compiler(image)
    labels = {PROCESSORS.get(image.machine, "other processor"), COMPILER_LABELS.get(compiler)}
    if read_rich_header(image):
        labels |= {RICH_HEADER, VISUAL_STUDIO.get(linker_version)}
    elif linker_version == 2 and compiler not in ("Delphi", ".NET"):  # GNU ld writes the version of binutils
        labels.add("GNU linker")
    libraries = [library.name.lower() for library in image.libraries]
    labels |= {
        label for prefix, label in LIBRARY_PREFIXES.items() if any(name.startswith(prefix) for name in libraries)
    }
    return frozenset(filter(None, (*labels, identify_container(image))))
