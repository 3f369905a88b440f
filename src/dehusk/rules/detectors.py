"""Matchers that a regular expression cannot express.

A detector takes a rule's subject (one character for each byte, or decoded UTF-16) and returns a description of what it
recognised, or None.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import pairwise

from dehusk.features.windows_api import get_api_words, is_api_like_name, load_library_names
from dehusk.pe.packing import load_packers
from dehusk.rules.der import format_der_parse, parse_der_window

_PADDING_DESCRIPTIONS = {
    0x00: "zero padding",
    0xCC: "int3 padding between functions",
    0x90: "nop padding",
    0xFF: "ff filler",
}
_SMALL_INTEGERS_PATTERN = re.compile(rb"\0{0,3}(?:[^\0]\0\0\0)+(?:[^\0]\0{0,2})?|\0{1,3}[^\0]\0\0", re.DOTALL)
_REGISTERS = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di")
_PUSH_PATTERN = re.compile(r"(?:[P-SU-W]|A[T-W]){3,}(?:[jh].?|[3HL]|[Pt-u].?)?|@?(?:[SUVW]|A[T-W]){2,}H")
_PUSH_LIKE_WORDS = ("PUSH", "RUSH", "PURR", "PUSS", "SUSP", "SUPP", "RSVP")  # English that matches _PUSH_PATTERN
_POP_PATTERN = re.compile(r"(?=.{3})(?:.?[ 0@P`p(8HXhx])?((?:A[\\\]^_]|[XY\[\]^_]){3,})[3tu]?.?")
_STOP_WORD_PATTERN = re.compile(
    r"(?i)\b(?:an?|and|are|a[st]|be|been|by|can|cannot|could|do|does|for|from|has|have|i[fnst]|may|must|not?|o[fnr]"
    r"|please|should|that|the|this|to|was|when|will|with|would|your?)\b"
)


def _detect_der(subject: str) -> str | None:
    der_parse = parse_der_window(_encode_subject(subject))
    return format_der_parse(der_parse) if der_parse else None


def _detect_table(subject: str) -> str | None:
    """Recognise padding and tables of numbers: bytes that the layout of a file determines."""
    data = _encode_subject(subject)
    if len(data) < 4:
        return None
    distinct_count = len(set(data))
    if distinct_count <= 2 + (len(data) > 8) + len(data) // 16:
        for padding_byte, description in _PADDING_DESCRIPTIONS.items():
            if data.count(padding_byte) >= max(0.8 * len(data), 4):
                return description
    if b"\xcc\xcc\xcc" in data and len(data) <= 8:
        return _PADDING_DESCRIPTIONS[0xCC]
    if len(data) >= 6 and distinct_count <= 3 and (data[2:] == data[:-2] or data[3:] == data[:-3]):
        return "a repeating filler"
    if distinct_count == 1:
        return "a run of one byte"
    if 0 in data and len(data) >= 6:
        if data[4:] == data[:-4] and any(data[:2]) and data[:2] != b"\xff\xff":
            return "a table of pointers or numbers, four bytes apart"
        if not data.strip(b"\0\xff") or b"\x80\x01\0\0\0" in data or b"\x40\x01\0\0\0\0" in data:
            return "a table of 64-bit addresses or empty entries"
        if _SMALL_INTEGERS_PATTERN.fullmatch(data):
            return "a table of small 32-bit numbers"
    if len(data) >= 5 and data[1] - data[0] == data[2] - data[1] and _is_counter_sequence(list(data)):
        return "a counting table or an alphabet"
    return _detect_uint16_table(data)


def _detect_uint16_table(data: bytes) -> str | None:
    for alignment in (0, 1):
        high_bytes = data[1 - alignment :: 2]
        if len(high_bytes) < 2 or not 0 <= high_bytes[1] - high_bytes[0] <= 1:
            continue
        values = [int.from_bytes(data[offset : offset + 2], "little") for offset in range(alignment, len(data) - 1, 2)]
        if len(values) >= 3 and len(set(high_bytes)) == 1 and _is_counter_sequence(values) and not data.isalpha():
            return "a counting table"
        # A base relocation is 16 bits: its type (3 in PE32, 10 in PE32+), then an increasing offset.
        steps = [current - previous for previous, current in pairwise(values)]
        has_relocation_type = {byte >> 4 for byte in high_bytes} in ({3}, {10})
        if steps and has_relocation_type and high_bytes[-1] >= high_bytes[-2] and not data.isdigit():
            requires_alignment = len(high_bytes) < 3 or data.isalnum()
            has_valid_steps = all(4 <= step <= 256 and not (requires_alignment and step % 4) for step in steps)
            if has_valid_steps and (len(high_bytes) >= 3 or not data.isalnum()):
                return "base relocations"
    return None


def _is_counter_sequence(values: list[int]) -> bool:
    steps = {current - previous for previous, current in pairwise(values)}
    return len(steps) == 1 and steps <= {-1, 1, 2, 4, 8, 16}


def _detect_push_pop(subject: str) -> str | None:
    """Each x86 push or pop opcode is one printable byte, so code that saves registers is extracted as a string."""
    if len(subject) > 24 or subject[0] >= "a":
        return None
    if len(subject) >= 4 and subject not in _PUSH_LIKE_WORDS and _PUSH_PATTERN.fullmatch(subject):
        opcodes = re.sub(r"(?<!A)[^P-WA].*", "", subject.removeprefix("@"))
    elif (pop_match := _POP_PATTERN.fullmatch(subject)) and len(set(pop_match[1])) > 2:
        opcodes = pop_match[1]
    else:
        return None
    register_prefix = "r" if "A" in opcodes or subject[0] == "@" or subject[-1] in "HL" else "e"
    return "; ".join(
        ("push " if opcode <= "W" else "pop ")
        + (f"r{8 + ord(opcode) % 8}" if rex_prefix else register_prefix + _REGISTERS[ord(opcode) % 8])
        for rex_prefix, opcode in re.findall(r"(A?)([P-_])", opcodes)
    )


def _detect_prose(subject: str) -> str | None:
    if subject.count(" ") < 2:
        return None
    words = [word.strip(".,:;!?()'\"&").lower() for word in subject.split()]
    alphabetic_count = sum(word.isalpha() and len(word) > 1 for word in words)
    return subject if alphabetic_count >= max(3, 0.6 * len(words)) and _STOP_WORD_PATTERN.search(subject) else None


def _detect_api_word_part(subject: str) -> str | None:
    word = subject.strip("\0")
    return word if word.isalpha() and 3 < len(word) < 9 and word.lower() in _join_api_words() else None


def _detect_spaced_word(subject: str) -> str | None:
    """A word next to a space cannot be part of a function name."""
    word = subject.strip(" .,")
    return _detect_api_word_part(word) if " " in subject and word[1:].islower() else None


def _detect_api_name(subject: str) -> str | None:
    return subject if is_api_like_name(subject) else None


def _detect_system_library(subject: str) -> str | None:
    return subject if not load_library_names().isdisjoint((subject, subject.removesuffix(".dll"))) else None


def _detect_packer_marker(subject: str) -> str | None:
    # In a section table, the previous header's flags precede a name and zero bytes follow it.
    return _load_packer_markers().get(subject.strip("\0").lstrip("\0@`\xc0\xe0\x80"))


@cache
def _join_api_words() -> str:
    return " ".join(get_api_words())


@cache
def _load_packer_markers() -> dict[str, str]:
    return {
        marker: f"{marker} ({packer.name})"
        for packer in load_packers()
        for marker in (*packer.sections, *map(bytes.decode, packer.markers))
    }


def _encode_subject(subject: str) -> bytes:
    return subject.encode("latin-1", "replace")


# Keyed by the value of `detector` in a rule file.
DETECTORS: dict[str, Callable[[str], str | None]] = {
    "der": _detect_der,
    "table": _detect_table,
    "push_pop": _detect_push_pop,
    "prose": _detect_prose,
    "part_of_api_word": _detect_api_word_part,
    "spaced_word": _detect_spaced_word,
    "packer_mark": _detect_packer_marker,
    "system_library": _detect_system_library,
    "api_words": _detect_api_name,
}
