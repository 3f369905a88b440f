"""Parsing of the values of label, packing and other boolean columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN
from dehusk.core.errors import InputError
from dehusk.data.packer_names import classify_packer_name

TRUE_VALUES = {"1", "true", "yes", "y", "t"}
FALSE_VALUES = {"0", "false", "no", "n", "f"}
MISSING_VALUES = {"", "?", "-", "unknown", "unlabelled", "unlabeled", "na", "n/a", "nan", "null"}
MALICIOUS_VALUES = {"malicious", "malware", "mal", "m", "bad", "virus", "infected", "ransomware", "trojan"}
BENIGN_VALUES = {"benign", "benignware", "goodware", "b", "good", "clean", "legitimate", "legit", "normal", "safe"}
_NEGATIONS = [word + separator for word in ("no", "not", "non") for separator in (" ", "_", "-", "")]
MALICIOUS_VALUES |= {"unsafe"} | {negation + word for negation in _NEGATIONS for word in ("benign", "clean", "safe")}
BENIGN_VALUES |= {"harmless", "cleanware", "uninfected"} | {
    negation + word for negation in _NEGATIONS for word in ("malicious", "malware", "infected", "virus", "ransomware")
}
UNPACKED_VALUES = {"unpacked", "plain", "none", "native", "original", "unprotected", "nothing", "nothing found"} | {
    token.replace(" ", separator)
    for token in ("not packed", "non packed", "no packer")
    for separator in (" ", "_", "-", "")
}
BENIGN_NAME_PATTERN = re.compile(
    r"benign|legit|good|clean|safe|trusted|harmless|whitelist|allowlist|(?<![a-z])no[tn]?.?mal[wi]"
)
ZERO_FRACTION_PATTERN = re.compile(r"(?:[.,]0+(?:e\+00)?|e\+00)$")
BOOLEAN_NUMBERS = {"true": "1", "false": "0"}  # a Table stores booleans as numbers


class CodedColumn(NamedTuple):
    """A column as `Table.factorize_column` returns it, with its name."""

    name: str
    values: Sequence[str]
    codes: Array  # (rows,) indices into `values`; -1 is missing


def encode_cells(name: str, cells: Sequence[str | None]) -> CodedColumn:
    """Return the column `name` whose rows have the text `cells`. An empty cell is missing."""
    codes: dict[str, int] = {}
    row_codes = np.array([codes.setdefault(cell, len(codes)) if cell else -1 for cell in cells], np.int64)
    return CodedColumn(name, list(codes), row_codes)


def normalise_value(value: str) -> str:
    """Return `value` stripped, lower-cased and without a zero fraction, so that " 1.0" equals "1"."""
    return ZERO_FRACTION_PATTERN.sub("", value.strip().lower())


def parse_booleans(values: Sequence[str]) -> list[int] | None:
    """Return 1, 0 or UNKNOWN for each of `values`, or None if any is neither a boolean nor missing."""
    return _map_values(values, TRUE_VALUES, FALSE_VALUES)


def parse_labels(
    column: str, values: Sequence[str], *, inverted: bool = False, malicious: str | None = None
) -> list[int]:
    """Return 1 (malicious), 0 (benign) or UNKNOWN for each of the distinct `values` of the label `column`.

    In an `inverted` column, such as `legitimate`, true means benign. `malicious` is the user's value for the
    malicious class. Raise InputError if the encoding is ambiguous.
    """
    tokens = [normalise_value(value) for value in values]
    preview = ", ".join(map(repr, values[:6])) + (", ..." if len(values) > 6 else "")
    if malicious is not None:
        malicious_token, *tokens = (
            BOOLEAN_NUMBERS.get(token, token) for token in (normalise_value(malicious), *tokens)
        )
        class_tokens = set(tokens) - MISSING_VALUES - ({"-1"} if "0" in tokens and malicious_token != "-1" else set())
        is_absent_class = class_tokens | {malicious_token} == {"0", "1"}  # a table may contain benign rows only
        if (malicious_token not in class_tokens and not is_absent_class) or len(class_tokens) > 2:
            raise InputError(
                f"--malicious is {malicious!r}, which must be one of two values; {column!r} contains {preview}."
            )
        return [int(token == malicious_token) if token in class_tokens else UNKNOWN for token in tokens]
    if set(tokens) - MISSING_VALUES == {"-1", "1"}:
        raise InputError(
            f"The label {column!r} contains -1 and 1, and -1 may mean benign or unlabelled. "
            "If it is a class, specify the malicious value with --malicious."
        )
    if not inverted and BENIGN_NAME_PATTERN.search(column.lower()) and set(tokens) & (TRUE_VALUES | FALSE_VALUES):
        raise InputError(
            f"The label {column!r} contains {preview}, and its name suggests that true means benign. "
            "Specify the malicious value with --malicious."
        )
    positive_values, negative_values = (FALSE_VALUES, TRUE_VALUES) if inverted else (TRUE_VALUES, FALSE_VALUES)
    if (labels := _map_values(values, positive_values | MALICIOUS_VALUES, negative_values | BENIGN_VALUES)) is None:
        raise InputError(
            f"The label {column!r} contains {preview}, and the malicious value is ambiguous. Use 0 and 1, or "
            "benign and malicious; for two other values, specify the malicious one with --malicious."
        )
    return labels


def parse_packed_labels(column: str, values: Sequence[str]) -> list[int]:
    """Return 1 (packed), 0 or UNKNOWN for each of the distinct `values` of the packing label `column`.

    Values are booleans, or a packer detector's output, which `classify_packer_name` reads. Raise InputError for other
    numbers, and for two unrecognised words.
    """
    tokens = [normalise_value(value) for value in values]
    known_values = _build_mapping(TRUE_VALUES, FALSE_VALUES | UNPACKED_VALUES)
    packed = [known_values[token] if token in known_values else classify_packer_name(token) for token in tokens]
    unrecognised = {token for token, value in zip(tokens, packed, strict=True) if value == UNKNOWN} - set(known_values)
    # Two unrecognised words and nothing else are probably booleans in another language.
    is_ambiguous = len(unrecognised) == 2 and set(packed) == {UNKNOWN} and "packer" not in column.lower()
    if is_ambiguous or any(token.replace(".", "").isdigit() for token in unrecognised):
        raise InputError(
            f"The packed column {column!r} contains {', '.join(map(repr, values[:6]))}; expected 0 and 1, yes and no, "
            "or packer names and 'none'. Name another column with --packed, or exclude this one with --drop."
        )
    return packed


def _build_mapping(positive_values: set[str], negative_values: set[str]) -> dict[str, int]:
    missing = dict.fromkeys(MISSING_VALUES | {"-1"}, UNKNOWN)
    return missing | dict.fromkeys(positive_values, 1) | dict.fromkeys(negative_values, 0)


def _map_values(values: Sequence[str], positive_values: set[str], negative_values: set[str]) -> list[int] | None:
    mapping = _build_mapping(positive_values, negative_values)
    tokens = [normalise_value(value) for value in values]
    return [mapping[token] for token in tokens] if all(token in mapping for token in tokens) else None
