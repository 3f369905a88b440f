"""Short printable descriptions of columns, and decoding of the text in their payloads."""

import re

from dehusk.core.feature import Family, Feature
from dehusk.core.text import truncate_text
from dehusk.features.bookkeeping import normalise_name
from dehusk.features.ember.constants import DLL_FLAGS, FILE_FLAGS
from dehusk.features.fields import get_field_titles
from dehusk.features.windows_api import load_api_catalogue

_CHARACTER = rb"[\t\n\r\x20-\x7e]"
_ASCII = re.compile(_CHARACTER + rb"+")
# An n-gram may start on a character's high byte, end on a low byte, and span terminators.
_LATIN_UTF16 = re.compile(rb"\0*(?:%s\0(?:\0\0)*)+(?:%s|\0)?" % (_CHARACTER, _CHARACTER))
_ADJACENT_UTF16 = re.compile(rb"%s\0%s" % (_CHARACTER, _CHARACTER))
_CYRILLIC_UTF16 = re.compile(rb"(\x04?)((?:[\x10-\x4f]\x04|[ ,.]\0){2,})[\x10-\x4f]?")
_EXPANSIONS = {
    "operatingsystem": "OS",
    "rawsize": "raw size",
    "virtualsize": "virtual size",
    "virtualaddress": "address",
    "pointerdata": "file offset",
    "numstrings": "count",
    "avlength": "mean length",
}
_FLAGS = {normalise_name(flag): flag for flag in (*FILE_FLAGS, *DLL_FLAGS)}
_EXPANDABLE = re.compile("|".join(_EXPANSIONS))


def decode_ascii(payload: bytes) -> str | None:
    """Return `payload` as text, or None unless every byte is printable ASCII or white space."""
    return payload.decode() if _ASCII.fullmatch(payload) else None


def decode_utf16(payload: bytes) -> str | None:
    """Return `payload` decoded as UTF-16 at either alignment, or None. Inner terminators become spaces."""
    if b"\0" in payload and _ADJACENT_UTF16.search(payload) and _LATIN_UTF16.fullmatch(payload):
        return re.sub(rb"\0{2,}", b" ", payload.strip(b"\0")).replace(b"\0", b"").decode()
    if payload.count(4) >= 3 and (match := _CYRILLIC_UTF16.fullmatch(payload)):
        return match[2].decode("utf-16-le")
    return None


def describe_feature(feature: Feature) -> str:
    """Return a one-line description of `feature`. The caller must escape it for HTML or terminal markup."""
    if feature.title:
        return feature.title
    match feature.family:
        case Family.NGRAM | Family.STRING:
            return describe_bytes(feature.payload, "string" if feature.family is Family.STRING else "text")
        case Family.OPCODE:
            return truncate_text("opcodes " + " ".join(feature.mnemonics))
        case Family.IMPORT:
            api = load_api_catalogue().get(feature.token)
            return truncate_text(f"import {api.canonical_name if api else _restore_token_case(feature)}")
        case Family.EXPORT:
            return truncate_text(f"export {_restore_token_case(feature)}")
        case Family.SANDBOX | Family.CAPABILITY:
            return truncate_text(f"{feature.location} {feature.detail}", 120)
        case Family.DLL:
            return truncate_text(f"imports from {feature.token}")
    title = get_field_titles().get(feature.token) if feature.is_static else None
    if title is None:
        return truncate_text(feature.name.strip()) or "unnamed column"
    if "{}" in title:
        detail = _FLAGS.get(feature.detail, feature.detail)
        title = " ".join(_EXPANDABLE.sub(lambda word: _EXPANSIONS[word[0]], title.format(detail)).split())
    elif feature.detail:
        title = f"{title} = {feature.detail}"
    return truncate_text(f"{feature.location} {title}".strip())


def describe_bytes(payload: bytes, noun: str = "text", limit: int = 48) -> str:
    """Describe `payload` as UTF-16, ASCII (introduced by `noun`) or hex, truncated to `limit` characters."""
    if text := decode_utf16(payload):
        return f'UTF-16 text "{truncate_text(text, limit)}"'
    if text := decode_ascii(payload):
        return f'{noun} "{truncate_text(text, limit)}"'
    return "bytes " + truncate_text(payload[:limit].hex(" "), limit)


def _restore_token_case(feature: Feature) -> str:
    suffix = feature.name.strip()[-len(feature.token) :]
    return suffix if suffix.lower() == feature.token else feature.token
