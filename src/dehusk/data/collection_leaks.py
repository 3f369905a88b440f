"""Detection of columns that identify the machine on which samples were analysed.

If the classes ran on different sandbox machines, a path that contains an account or a volume of one of them predicts
the label, and says nothing about the sample.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.dataset import CollectionLeak
from dehusk.core.feature import Family, Feature
from dehusk.core.table import Table
from dehusk.features.bookkeeping import normalise_name

MIN_RATE_RATIO = 2  # between the classes' shares of rows that have an identifier
MIN_Z_SCORE = 4  # of that difference; one table may test hundreds of identifiers
MIN_EXCLUSIVE_RATE_RATIO = 100

_GUID = r"\{?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
USER_NAME = "user name"
_IDENTIFIER_PATTERNS = {
    # Without the final relative id, which is the same on every machine.
    "account SID": re.compile(r"(s[-_]1[-_]5[-_]21(?:[-_]\d{4,10}){3})"),
    "volume GUID": re.compile(rf"volume[\\/]*{_GUID}"),
    "network adapter GUID": re.compile(
        rf"(?:tcpip6?_|npf_|(?:interfaces|adapters|wpad|networklist[\\/]+profiles)[\\/]+){_GUID}"
    ),
    "MAC address": re.compile(r"wpad[\\/]+((?:[0-9a-f]{2}-){5}[0-9a-f]{2})(?![0-9a-f])"),
    # Only the names that Windows generates.
    "host name": re.compile(
        r"(?<![a-z0-9-])((?:desktop|laptop)-[a-z0-9]{7,8}|win-[a-z0-9]{11}|[a-z0-9]{2,12}-pc)(?![a-z0-9.-])"
    ),
    USER_NAME: re.compile(r"(?:[\\/](?:users|documents and settings|docume~1))[\\/]+([^\\/<>*%]+)(?=[\\/])"),
}
_CANDIDATE = re.compile(r"[\\/{-]|s_1_5", re.IGNORECASE)
# The same on every installation: shared profiles, and the loopback adapter of Windows 7.
_UNIVERSAL_IDENTIFIERS = {"public", "default", "default user", "all users", "846ee342-7039-11de-9d20-806e6f6e6963"}
_GENERIC_USER_NAMES = {"administrator", "admini~1", "admin", "user"}
_MACHINE_COLUMN = re.compile(
    r"(?:sandbox|analysis|guest)?(?:host(?:name|id)?|computer(?:name)?|user(?:name|sid)|account(?:name|sid)?|sid|mac(?:address)?"
    r"|machine(?:name|id|guid|label)|vm(?:name|id)?)|(?:sandbox|analysis|guest)(?:machine|user)|sandbox(?:name|id)?"
)
_FILE_CONTENT_FAMILIES = (Family.STRING, Family.NGRAM)  # a path inside a file is its author's, not the sandbox's


class _Occurrence(NamedTuple):
    kind: str
    identifier: str
    columns: list[int]
    counts: Array  # (2,) benign and malicious rows that have the identifier


def find_collection_leaks(
    table: Table, features: Sequence[Feature], candidates: Array, labels: Array
) -> tuple[CollectionLeak, ...]:
    """Return the machine identifiers in the table columns `candidates` that differ by class, most frequent first.

    `features` has one entry per table column, and `labels` is (rows,) of 1, 0 or UNKNOWN. An identifier is judged on
    all its columns together, so different activity under an account that both classes share is not a leak.
    """
    class_masks = np.array([labels == 0, labels == 1])
    class_sizes = class_masks.sum(axis=1)
    if not class_sizes.all():
        return ()
    occurrences = [
        *_find_in_names(table, features, candidates, class_masks),
        *_find_in_cells(table, features, candidates, class_masks),
    ]
    skewed = [occurrence for occurrence in occurrences if _differs_by_class(occurrence.counts, class_sizes)]
    user_classes = {int((item.counts / class_sizes).argmax()) for item in skewed if item.kind == USER_NAME}
    leaks = []
    for kind, identifier, columns, counts in sorted(skewed, key=lambda occurrence: -occurrence.counts.sum()):
        # On one machine, one class may simply use the profile directory more, as ransomware does.
        rates = counts / class_sizes
        is_exclusive = rates.max() >= MIN_EXCLUSIVE_RATE_RATIO * rates.min() and identifier not in _GENERIC_USER_NAMES
        if kind != USER_NAME or len(user_classes) == 2 or is_exclusive:
            names = tuple(table.columns[column].name for column in columns)
            identifier = identifier.upper() if kind == "account SID" else identifier
            leaks.append(CollectionLeak(kind, identifier, names, int(counts[0]), int(counts[1])))
    return tuple(leaks)


def describe_collection_leak(leak: CollectionLeak) -> str:
    """Return the exclusion reason for the columns of `leak`."""
    return (
        f"It identifies the machine that analysed the samples: its {leak.kind} occurs in {leak.benign_count:,} benign "
        f"and {leak.malicious_count:,} malicious rows."
    )


def _find_in_names(
    table: Table, features: Sequence[Feature], candidates: Array, class_masks: Array
) -> Iterator[_Occurrence]:
    columns_by_identifier: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index in candidates.tolist():
        feature = features[index]
        if feature.family in _FILE_CONTENT_FAMILIES or not _CANDIDATE.search(feature.name):
            continue
        for kind, pattern in _IDENTIFIER_PATTERNS.items():
            for identifier in sorted(set(pattern.findall(feature.name.lower())) - _UNIVERSAL_IDENTIFIERS):
                columns_by_identifier[kind, identifier].append(index)
    for (kind, identifier), columns in columns_by_identifier.items():
        is_present = np.zeros(table.n_rows, bool)
        for batch in split_into_batches(len(columns), 8 * table.n_rows):
            is_present |= (table.read_numbers(columns[batch]) > 0).any(axis=0)
        yield _Occurrence(kind, identifier, columns, (class_masks & is_present).sum(axis=1))


def _find_in_cells(
    table: Table, features: Sequence[Feature], candidates: Array, class_masks: Array
) -> Iterator[_Occurrence]:
    for index in candidates.tolist():
        column = table.columns[index]
        if (
            column.categories
            and not features[index].is_static
            and _MACHINE_COLUMN.fullmatch(normalise_name(column.name))
        ):
            codes = table.get_stored_values(index).astype(np.int64) + 1
            counts = np.array([np.bincount(codes[mask], minlength=len(column.categories) + 1) for mask in class_masks])
            for level in np.flatnonzero(counts[:, 1:].sum(axis=0) >= MIN_Z_SCORE).tolist():
                yield _Occurrence("machine name", column.categories[level], [index], counts[:, level + 1])


def _differs_by_class(counts: Array, class_sizes: Array) -> bool:
    rates, pooled_rate = counts / class_sizes, counts.sum() / class_sizes.sum()
    standard_error = np.sqrt(pooled_rate * (1 - pooled_rate) * (1 / class_sizes).sum())
    # The normal approximation fails for a few rows of a rare class, so the count must exceed chance too.
    excess_class = rates.argmax()
    chance = (class_sizes[excess_class] / class_sizes.sum()) ** counts[excess_class]
    is_significant = np.ptp(rates) > MIN_Z_SCORE * standard_error and chance < 1e-4
    return bool(is_significant and rates.max() >= MIN_RATE_RATIO * rates.min())
