"""Assemble overlapping byte n-grams into the longer byte run that contains them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dehusk.core.feature import Family, Feature
from dehusk.core.text import truncate_text
from dehusk.features.descriptions import decode_utf16, describe_bytes
from dehusk.rules.der import format_der_parse, parse_der_window

_MIN_OVERLAP = 3  # bytes
_MAX_DESCRIPTION_LENGTH = 240


@dataclass(frozen=True, slots=True)
class NgramRun:
    payload: bytes
    members: tuple[str, ...]  # column names, in the order of their offsets in `payload`
    decoded: str


class _Edge(NamedTuple):
    overlap: int  # bytes
    ngram: bytes


def stitch(features: Sequence[Feature], linked: Callable[[str, str], bool]) -> list[NgramRun]:
    """Assign each n-gram in `features` to exactly one run, possibly of one member. Other families are ignored.

    Two n-grams are joined if a suffix of one is a prefix of the other and `linked`, called with their column names,
    says that they co-occur. A run ends at a branch, and never contains an n-gram twice. Runs are ordered by their
    first member in `features`.
    """
    names_by_ngram: dict[bytes, list[str]] = defaultdict(list)  # one payload can have several column names
    for feature in dict.fromkeys(features):
        if feature.family is Family.NGRAM and feature.payload:
            names_by_ngram[feature.payload].append(feature.name)

    def is_linked(first: bytes, second: bytes) -> bool:
        return linked(names_by_ngram[first][0], names_by_ngram[second][0])

    successors = _find_unique_successors(list(names_by_ngram), is_linked)
    predecessors = {edge.ngram: ngram for ngram, edge in successors.items()}
    runs, visited = [], set[bytes]()
    for ngram in names_by_ngram:
        if ngram in visited:
            continue
        head = ngram
        while head in predecessors and (head := predecessors[head]) != ngram:  # a cycle starts at its first member
            pass
        payload, chain = bytearray(head), [head]
        while (edge := successors.get(chain[-1])) and edge.ngram != head:
            payload += edge.ngram[edge.overlap :]
            chain.append(edge.ngram)
        visited.update(chain)
        members = tuple(name for member in chain for name in names_by_ngram[member])
        runs.append(NgramRun(bytes(payload), members, _describe_run(bytes(payload))))
    return runs


def _describe_run(payload: bytes) -> str:
    """Decode `payload` as DER, UTF-16 or ASCII if possible, else format it as hexadecimal."""
    if not decode_utf16(payload) and (der_parse := parse_der_window(payload)):
        return truncate_text(f"DER: {format_der_parse(der_parse)}", _MAX_DESCRIPTION_LENGTH)
    return describe_bytes(payload, limit=_MAX_DESCRIPTION_LENGTH)


def _find_unique_successors(ngrams: list[bytes], is_linked: Callable[[bytes, bytes], bool]) -> dict[bytes, _Edge]:
    """Map each n-gram to its successor, if each of the two overlaps the other more than it does any third n-gram."""
    ngrams_by_prefix: dict[bytes, list[bytes]] = defaultdict(list)
    for ngram in ngrams:
        for overlap in range(_MIN_OVERLAP, len(ngram)):
            ngrams_by_prefix[ngram[:overlap]].append(ngram)
    outgoing: dict[bytes, list[_Edge]] = defaultdict(list)
    incoming: dict[bytes, list[_Edge]] = defaultdict(list)
    for ngram in ngrams:
        for overlap in range(_MIN_OVERLAP, len(ngram)):
            suffix = ngram[-overlap:]
            if _is_specific_overlap(suffix, shift=len(ngram) - overlap):
                for successor in ngrams_by_prefix.get(suffix, ()):
                    if successor != ngram and is_linked(ngram, successor):
                        outgoing[ngram].append(_Edge(overlap, successor))
                        incoming[successor].append(_Edge(overlap, ngram))
    return {
        ngram: edge
        for ngram, edges in outgoing.items()
        if (edge := _find_longest_edge(edges)) and _find_longest_edge(incoming[edge.ngram]) == (edge.overlap, ngram)
    }


def _is_specific_overlap(overlap: bytes, shift: int) -> bool:
    """Padding such as 00 00 00 00 00, or one UTF-16 letter between zero bytes, does not determine an alignment."""
    is_periodic = len(set(overlap)) == 1 or (len(overlap) > 3 and overlap[2:] == overlap[:-2])
    min_nonzero_count = 1 if shift == 1 else _MIN_OVERLAP - (shift == 2)
    return not is_periodic and len(overlap) - overlap.count(0) >= min_nonzero_count


def _find_longest_edge(edges: list[_Edge]) -> _Edge | None:
    """Return the edge with the longest overlap, or None if it is not unique."""
    longest = max(edges)
    return longest if sum(edge.overlap == longest.overlap for edge in edges) == 1 else None
