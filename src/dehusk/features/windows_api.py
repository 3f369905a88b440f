"""A catalogue of Windows and run-time library functions, with their canonical names and purpose groups.

windows_api.toml groups common functions by purpose. windows_exports.toml is generated, and lists the rest.
"""

import re
from functools import cache
from typing import Any, NamedTuple

from dehusk.core.toml_files import read_packaged_toml

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z][a-z]+")
_SHORT_WORD = re.compile(r"(?!l?str|wcs|mem|isw)[A-Za-z][a-z0-9]{0,9}")


class Api(NamedTuple):
    canonical_name: str
    group: str
    is_word: bool = False  # a short name that may be an ordinary word, such as `time` or `Escape`


@cache
def load_api_groups() -> dict[str, list[str]]:
    """Return the function names of each group in windows_api.toml."""
    document = read_packaged_toml("features/data/windows_api.toml")
    return {group: names.split() for group, names in document.items()}


@cache
def load_api_catalogue() -> dict[str, Api]:
    """Return each function by lower-cased name.

    A listed name takes precedence over an A, W, Ex or Zw variant of another; otherwise the first group does.
    The generated list has the lowest precedence.
    """
    listed = [(name, group) for group, names in reversed(load_api_groups().items()) for name in names]
    apis: dict[str, Api] = {}
    for group, text in _load_exports()["functions"].items():
        names = text.split()
        for name in [*(name[:-1] for name in names if name[-1] == "W" and name[-2].islower()), *names]:
            apis[name.lower()] = Api(name, group, len(name) <= 10 and _SHORT_WORD.fullmatch(name) is not None)
    for name, group in listed:
        if name[0].isupper():
            variants = [name + suffix for suffix in ("A", "W", "Ex", "ExA", "ExW")]
            if name.startswith("Nt"):
                variants += ["Zw" + name[2:], "Zw" + name[2:] + "Ex"]
            apis.update({variant.lower(): Api(variant, group) for variant in variants})
    apis.update({name.lower(): Api(name, group, group == "c_library_words") for name, group in listed})
    return apis


@cache
def load_library_names() -> frozenset[str]:
    """Return the lower-cased file names of the DLLs that Windows provides."""
    return frozenset(_load_exports()["libraries"].split())


@cache
def _load_exports() -> dict[str, Any]:
    return read_packaged_toml("features/data/windows_exports.toml")


def is_api_column(lowered: str) -> bool:
    """Return whether the bare name `lowered` is unambiguously a function, unlike C's `time`, `system` or `log`."""
    api = load_api_catalogue().get(lowered)
    return api is not None and not api.is_word


@cache
def _build_word_sets() -> tuple[frozenset[str], frozenset[str]]:
    names = [_WORD.findall(name) for names in load_api_groups().values() for name in names if name[0].isupper()]
    first_words = frozenset(words[0].lower() for words in names if len(words) > 1 and len(words[0]) > 1)
    return first_words, frozenset(word.lower() for words in names for word in words if len(word) > 1)


def is_api_like_name(lowered: str) -> bool:
    """Return whether `lowered` consists of words from catalogued functions, as GetPrinterDriverDirectoryW does."""
    first_words, words = _build_word_sets()
    if not 9 <= len(lowered) <= 64 or lowered[:2] not in _get_first_word_prefixes():
        return False
    # By word end offset: the maximum count of letters in words of four or more. Shorter words match by chance.
    coverage = {end: end * (end > 3) for end in range(2, 13) if lowered[:end] in first_words}
    if not coverage:
        return False
    for start in range(2, len(lowered)):
        if start in coverage:
            for end in range(start + 2, len(lowered) + 1):
                if lowered[start:end] in words:
                    coverage[end] = max(coverage.get(end, 0), coverage[start] + (end - start) * (end - start > 3))
    return max(coverage.get(len(lowered), 0), coverage.get(len(lowered) - (lowered[-1] in "aw"), 0)) >= 6


@cache
def _get_first_word_prefixes() -> frozenset[str]:
    return frozenset(word[:2] for word in _build_word_sets()[0])


def get_api_words() -> frozenset[str]:
    """Return the lower-cased words that occur in catalogued function names."""
    return _build_word_sets()[1]
