"""Checks of the label against the rest of the data: its polarity, and files that have both labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.core.text import format_count
from dehusk.data.groups import MISSING_GROUP_VALUES
from dehusk.data.labels import BENIGN_VALUES, CodedColumn, normalise_value, parse_booleans
from dehusk.features.bookkeeping import get_bookkeeping_kind, normalise_name

MIN_HINTED_ROWS = 5
MIN_CONTRADICTED_SHARE = 0.8  # of the rows that have a hint; fewer contradictions are label noise
MIN_HINT_DIFFERENCE = 0.1  # between the classes' mean hints, which run from -1 (benign) to 1 (malicious)
MIN_DETECTIONS = 5  # engines; fewer detections are common for benign files
MAX_HINTED_ROWS = 20_000  # evenly spaced, since polarity is a property of the whole column
MAX_VALUES_SHOWN = 3

_MALWARE_TYPES = "trojan|backdoor|ransom(?:ware)?|worm|virus|rootkit|spyware|adware|keylogger|botnet|malware|malicious"
_MALICIOUS_TEXT = re.compile(
    rf"virus.?share|malware.?bazaar|malshare|vx.?(?:heaven|underground|vault)|(?<![a-z])(?<!anti.)(?:{_MALWARE_TYPES})(?![a-z])"
)
_BENIGN_TEXT = re.compile(
    r"(?<![a-z])(?:benign(?:ware)?|goodware|cleanware|legitimate|no[tn]?[\W_]*mal(?:ware|icious))(?![a-z])"
)
_COUNT_COLUMN = re.compile(
    r"(?:vt|av|num|virustotal)?(?:positives|detections?(?:ratio|count)?)|maliciousvt|vtmalicious|(?:vt|av)ratio"
)
_FAMILY_COLUMN = re.compile(r"(?:malware)?family(?:name|label)?|avclass.*|threat(?:name|label)|detectionname")
_COUNT = re.compile(r"(\d+)(?:\s*/\s*\d+)?")


def can_hint_at_class(name: str) -> bool:
    """Return whether the column `name` contains file names, sources, families or detection counts."""
    return _select_hint_function(name) is not None


def check_label_polarity(label: CodedColumn, labels: Array, other_columns: Iterable[CodedColumn]) -> None:
    """Raise InputError if one of `other_columns` shows that the (rows,) `labels`, read from `label`, are inverted.

    Only a label of numbers or booleans is checked: words such as "benign" state their own polarity.
    """
    if parse_booleans(label.values) is None:
        return
    rows = np.flatnonzero(labels != UNKNOWN)
    rows = rows[:: max(1, len(rows) // MAX_HINTED_ROWS) | 1]  # an odd step, since the classes may alternate
    signs = 2 * labels[rows].astype(np.int64) - 1
    for column in other_columns:
        if (get_hint := _select_hint_function(column.name)) is None:
            continue
        codes, code_indices = np.unique(column.codes[rows], return_inverse=True)
        hints = np.array([get_hint(column.values[code]) if code >= 0 else 0 for code in codes], np.int64)[code_indices]
        is_contradicted, hinted_count = hints == -signs, np.count_nonzero(hints)
        benign_hint, malicious_hint = (hints[signs == sign].sum() / max(1, (signs == sign).sum()) for sign in (-1, 1))
        if (
            hinted_count >= MIN_HINTED_ROWS
            and is_contradicted.sum() >= MIN_CONTRADICTED_SHARE * hinted_count
            and benign_hint - malicious_hint >= MIN_HINT_DIFFERENCE
        ):
            row = rows[is_contradicted.argmax()]
            raise InputError(
                f"The label {label.name!r} may be inverted: {column.name!r} contradicts it in "
                f"{is_contradicted.sum() / hinted_count:.0%} of the rows in which it suggests a class. "
                f"Row {row + 1} has {column.values[column.codes[row]][:80]!r}, "
                f"but its label {label.values[label.codes[row]]!r} would mean "
                f"{'malicious' if labels[row] else 'benign'}. Specify the malicious value with --malicious."
            )


def _select_hint_function(name: str) -> Callable[[str], int] | None:
    """Return the function from a cell of the column `name` to 1 (malicious), -1 (benign) or 0, if it has one."""
    if _COUNT_COLUMN.fullmatch(normalise_name(name)):
        return _get_count_hint
    if _FAMILY_COLUMN.fullmatch(normalise_name(name)):
        return _get_family_hint
    return (
        _get_text_hint if get_bookkeeping_kind(name) in ("identifier", "path", "source", "antivirus", "hash") else None
    )


def _get_text_hint(text: str) -> int:
    """The last match decides, since the leading directories of a path often name the whole project."""
    text = text.lower()
    benign_end, malicious_end = (
        max((match.end() for match in pattern.finditer(text)), default=0) for pattern in (_BENIGN_TEXT, _MALICIOUS_TEXT)
    )
    return 1 if malicious_end > benign_end else -1 if benign_end else 0


def _get_family_hint(text: str) -> int:
    token = normalise_value(text)
    if token in BENIGN_VALUES:
        return -1
    return 0 if token in MISSING_GROUP_VALUES or not re.search("[a-z]", token) else _get_text_hint(token) or 1


def _get_count_hint(text: str) -> int:
    if not (match := _COUNT.fullmatch(normalise_value(text)[:20])):
        return 0
    return 1 if int(match[1]) >= MIN_DETECTIONS else -1 if int(match[1]) == 0 else 0


def describe_label_reading(subject: str, value_counts: Iterable[tuple[str, int, int]], unit: str) -> str:
    """Return the sentence that states how labels were read from `subject`.

    `value_counts` are (value, its label as 1, 0 or UNKNOWN, number of occurrences), and `unit` is what is counted.
    """
    values_by_label: dict[int, list[str]] = defaultdict(list)
    counts: dict[int, int] = defaultdict(int)
    for value, label, count in value_counts:
        values_by_label[label].append(value)
        counts[label] += count
    clauses = [
        f"{' or '.join(map(repr, values_by_label[label][:MAX_VALUES_SHOWN]))} as {name} "
        f"({format_count(counts[label], unit)})"
        for label, name in ((1, "malicious"), (0, "benign"))
        if counts[label]
    ]
    if not clauses:
        return f"No {unit} has a label."
    unlabelled = f" Unlabelled: {format_count(counts[UNKNOWN], unit)}." if counts[UNKNOWN] else ""
    return f"Labels were read from {subject}: {', '.join(clauses)}.{unlabelled}"


def count_conflicting_hashes(table: Table, hash_column: str, labels: Array) -> int:
    """Return the number of hashes in `hash_column` that occur with both of the (rows,) `labels` 0 and 1."""
    values, codes = table.factorize_column(table.column_index[hash_column])
    benign, malicious = (
        {values[code].strip().lower() for code in np.unique(codes[(labels == label) & (codes >= 0)]).tolist()}
        for label in (0, 1)
    )
    return len((benign & malicious) - MISSING_GROUP_VALUES)
