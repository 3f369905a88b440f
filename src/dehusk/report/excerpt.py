"""The bytes around a hit, laid out as a hex dump."""

from typing import NamedTuple

from dehusk.schema.observations import Excerpt

BYTES_PER_LINE = 16


class HexDumpLine(NamedTuple):
    offset: str
    hex: tuple[str, str, str]  # before the hit, the hit, and after it
    text: tuple[str, str, str]


def build_hex_dump(excerpt: Excerpt) -> list[HexDumpLine]:
    """Return the lines of a hex dump of `excerpt`, each split around the hit."""
    start, stop = excerpt.hit_range
    lines = []
    for offset in range(0, len(excerpt.text), BYTES_PER_LINE):
        first, last = (min(max(edge - offset, 0), BYTES_PER_LINE) for edge in (start, stop))
        digits = (
            bytes.fromhex(excerpt.hex[2 * offset : 2 * (offset + BYTES_PER_LINE)])
            .hex(" ")
            .ljust(3 * BYTES_PER_LINE - 1)
        )
        hex_parts = _split_text(digits, 3 * first, max(3 * first, 3 * last - 1))
        text_parts = _split_text(excerpt.text[offset : offset + BYTES_PER_LINE], first, last)
        lines.append(HexDumpLine(f"{excerpt.context_offset + offset:08x}", hex_parts, text_parts))
    return lines


def format_location(excerpt: Excerpt) -> str:
    parts = (f"offset {excerpt.offset:#x}", excerpt.section, excerpt.region, excerpt.detail)
    return ", ".join(dict.fromkeys(part for part in parts if part))


def list_decoded_fields(excerpt: Excerpt) -> dict[str, str | None]:
    """Return the string and certificate field that contain the hit, by display label."""
    fields = {"Whole string": excerpt.string}
    if field := excerpt.certificate:
        identifier = " ".join(part for part in (field.oid_name, field.oid and f"({field.oid})") if part)
        fields |= {"Certificate field": field.path, "Its value": f"{field.value} ({field.kind})", "Meaning": identifier}
    return fields


def _split_text(text: str, start: int, stop: int) -> tuple[str, str, str]:
    return text[:start], text[start:stop], text[stop:]
