"""Escaping of untrusted text for terminals and spreadsheets, and formatting of counts."""

import re

_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def escape_unprintable(text: str) -> str:
    """Backslash-escape the unprintable characters of `text`, so that it cannot control a terminal or hide content."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def truncate_text(text: str, max_length: int = 60) -> str:
    """Return `text` as one printable line of at most `max_length` characters, ending in "..." if truncated."""
    escaped = escape_unprintable(text[: max_length + 1])
    return escaped if len(escaped) <= max_length else escaped[: max_length - 3] + "..."


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised with "s" unless `count` is 1: "1,024 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate the CSV cell `text` as a formula."""
    return "'" + text if _FORMULA_PREFIX.match(text) else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `text`, if any."""
    return text[1:] if text.startswith("'") and _FORMULA_PREFIX.match(text) else text
