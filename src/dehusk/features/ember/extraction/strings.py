"""The `strings` group, and the match conditions of version 3's string patterns."""

import string
from functools import cache
from typing import Any

from dehusk.features.ember.constants import PATTERN_KEYS
from dehusk.kernels import string_statistics as string_shapes
from dehusk.kernels.entropy import compute_entropy_from_counts
from dehusk.kernels.string_statistics import (
    ANY_CHARACTER,
    STRING_BOUNDARY,
    Automaton,
    PatternLiteral,
    StringStatistics,
    build_automaton,
    compute_string_statistics,
)

_NON_WORD_CHARACTERS = "".join(set(ANY_CHARACTER) - set(string_shapes.WORD_CHARACTERS))
_HOST_CHARACTERS = string.ascii_letters + string.digits + "!#$&'()*+,-.:;=?@[]_~"

# A key that is in none of these tables is itself the phrase, matched case-insensitively.
_SHAPES = {
    "ipv4_addr": string_shapes.IPV4,
    "ipv6_addr": string_shapes.IPV6,
    "mac_addr": string_shapes.MAC,
    "email_addr": string_shapes.MAC,
    "btc_wallet": string_shapes.BITCOIN,
}
_CASE_SENSITIVE_PREFIXES = ("/", "Invoke-", "Start-", "crypt")
_PHRASE_BY_KEY = {
    "ftp": "ftp:",
    "get": "get /",
    "http": "http/",
    "onlick": "onclick",
    "post": "post /",
    "useragent": "user-agent",
}
_CONDITIONAL_PHRASES: dict[str, tuple[list[str], dict[str, Any]]] = {
    ".click(": (["click"], {"ignore_case": True, "before": ANY_CHARACTER.replace(STRING_BOUNDARY, "")}),
    "base64string": (
        [string.ascii_uppercase + string.ascii_lowercase + string.digits],
        {"repeats_last": True, "after": "/"},
    ),
    "dos_msg": (["!This program "], {}),
    "file_path": (["C:/"], {"before": _NON_WORD_CHARACTERS}),
    "registry_key": (["HKCU", "KHEY_", "KHLM"], {"before": _NON_WORD_CHARACTERS}),
    "url": (["ftp://", "http://", "https://"], {"before": _NON_WORD_CHARACTERS, "after": _HOST_CHARACTERS}),
}


def extract_v3_strings(data: bytes) -> dict[str, Any]:
    """Return the version 3 `strings` group of `data`, which counts the strings that match each pattern."""
    statistics = compute_string_statistics(data, _compile_patterns(PATTERN_KEYS))
    phrases, shapes = statistics.pattern_counts.tolist(), statistics.address_counts.tolist()
    counts = {
        key: count
        for index, key in enumerate(PATTERN_KEYS)
        if (count := shapes[_SHAPES[key]] if key in _SHAPES else phrases[index])
    }
    return _summarise_strings(statistics) | {"string_counts": counts}


def extract_v2_strings(data: bytes) -> dict[str, Any]:
    """Return the version 2 `strings` group of `data`, which counts four patterns over the whole file."""
    lowered = data.lower()
    return _summarise_strings(compute_string_statistics(data, _compile_patterns(()))) | {
        "paths": lowered.count(b"c:\\"),
        "urls": lowered.count(b"http://") + lowered.count(b"https://"),
        "registry": data.count(b"HKEY_"),
        "MZ": data.count(b"MZ"),
    }


def _summarise_strings(statistics: StringStatistics) -> dict[str, Any]:
    total = statistics.character_counts.sum()
    return {
        "numstrings": statistics.string_count,
        "avlength": int(total) / max(1, statistics.string_count),
        "printabledist": statistics.character_counts.tolist(),
        "printables": int(total),
        "entropy": compute_entropy_from_counts(statistics.character_counts),
    }


def list_phrases(key: str) -> list[PatternLiteral]:
    """Return the phrases that match the pattern `key`; empty for a shape such as an IP address."""
    default = [_PHRASE_BY_KEY.get(key, key)], {"ignore_case": not key.startswith(_CASE_SENSITIVE_PREFIXES)}
    texts, conditions = _CONDITIONAL_PHRASES.get(key, default)
    return [] if key in _SHAPES else [PatternLiteral(PATTERN_KEYS.index(key), text, **conditions) for text in texts]


@cache
def _compile_patterns(keys: tuple[str, ...]) -> Automaton:
    return build_automaton([phrase for key in keys for phrase in list_phrases(key)])
