"""Classify a feature from its accumulated hit locations, and format the reason."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from dehusk.core.feature import Family, Feature
from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.core.text import format_count, truncate_text
from dehusk.evidence.located.hit_context import is_import_feature
from dehusk.evidence.located.hit_counts import (
    ALL_FILES,
    MIN_REPORTED_SHARE,
    FileCounts,
    HitCounts,
    normalise_weights,
    sort_weights,
)
from dehusk.pe.toolchain import RICH_HEADER
from dehusk.rules.book import RuleBook
from dehusk.rules.locations import HitRole, classify_hit
from dehusk.schema.findings import FeatureClassification, find_majority_concept
from dehusk.schema.observations import Excerpt, Observation

MIN_FILES = 5  # for any claim about the distribution of a feature over programs
# A code sequence in at least this share of a class's unpacked files is not distinctive.
COMMON_BENIGN_SHARE, COMMON_MALICIOUS_SHARE = 1 / 3, 2 / 3
MIN_CLASS_RATIO = 3  # between the two classes' shares of files with a distinctive code sequence
MIN_PAYLOAD_SHARE = 0.25  # of all packed files, for a feature that occurs only in their payloads
# An n-gram represents an API or indicator only if this many strings hold this share of its behavioural weight.
TOP_STRING_COUNT, MIN_TOP_STRING_SHARE = 3, 0.6
DOMINANT_SHARE = 0.9
MAX_REPORTED_LOCATIONS = 4


class Exclusion(NamedTuple):
    sources: tuple[Concept, ...]
    target: Concept  # which receives their weight
    reason: str


def is_payload_marker(counts: HitCounts, all_files: FileCounts) -> bool:
    """Whether the feature is frequent in packed payloads and rare elsewhere, so that it identifies packed files."""
    min_count = max(MIN_FILES, DOMINANT_SHARE * len(counts.files), MIN_PAYLOAD_SHARE * all_files.packed_count)
    return counts.compressed_only_files.packed_count >= min_count


def is_mostly_inconclusive(counts: HitCounts) -> bool:
    return counts.conclusive_file_count < (1 - DOMINANT_SHARE) * len(counts.files)


def list_exclusions(feature: Feature, counts: HitCounts, all_files: FileCounts) -> list[Exclusion]:
    """Return the concepts that single hits of `feature` suggest, but that its distribution over the files rules out."""
    candidates: list[tuple[tuple[Concept, ...], Concept, str | None]] = [
        ((Concept.CODE,), Concept.UNKNOWN, _find_code_exclusion_reason(counts, all_files))
    ]
    if feature.family is Family.OPCODE:
        candidates.append(((Concept.PACKING,), Concept.UNKNOWN, _find_stub_exclusion_reason(counts, all_files)))
    if feature.family is Family.NGRAM:
        candidates.append(((Concept.API, Concept.INDICATOR), Concept.TEXT, _find_fragment_exclusion_reason(counts)))
    return [Exclusion(sources, target, reason) for sources, target, reason in candidates if reason]


def classify_located_feature(
    feature: Feature, counts: HitCounts, all_files: FileCounts, observation: Observation, *, single_file: bool
) -> FeatureClassification:
    """Classify `feature` from its `counts` over `all_files`. With `single_file`, the reason omits file statistics."""
    sentences = [] if single_file else [f"Found in {len(counts.files):,} of {len(all_files):,} files."]
    if is_payload_marker(counts, all_files):
        sentences.append(
            f"In {counts.compressed_only_files.packed_count:,} it lies only in a packer's compressed payload, where it "
            "is not the program's code or text, so it marks a packed file."
        )
        return FeatureClassification.from_concept(Concept.PACKING, Grade.OBSERVED, " ".join(sentences))

    concept_weights: defaultdict[Concept, float] = defaultdict(float)
    location_weights: defaultdict[str, float] = defaultdict(float)
    for (description, concept), weight in counts.concept_weights.items():
        concept_weights[concept] += weight
        location_weights[description] += weight
    sentences.append(_describe_locations(location_weights, single_file))
    if not is_import_feature(feature):
        sentences += _describe_typical_hit(next(iter(sort_weights(location_weights))), observation)
    if excluded_count := len(counts.files) - counts.conclusive_file_count:
        sentences.append(
            f"Excluded: {format_count(excluded_count, 'file')} where it lies only in compressed data or a packer's "
            "kept imports."
        )

    for sources, target, reason in list_exclusions(feature, counts, all_files):
        moved_weight = sum(concept_weights.pop(source, 0.0) for source in sources)
        concept_weights[target] += moved_weight
        if moved_weight >= MIN_REPORTED_SHARE * counts.conclusive_file_count:
            sentences.append(reason)
    if HitRole.PROGRAM_IMPORT in location_weights:
        half_call_weight = location_weights[HitRole.PROGRAM_IMPORT] / 2
        if concept_weights.get(Concept.TOOLCHAIN, 0) > half_call_weight > concept_weights.get(Concept.API, 0):
            sentences.append("It belongs to a language runtime or framework, so it says little about the program.")

    shares = normalise_weights(concept_weights)
    concept = find_majority_concept(shares)
    bears_on_security = None
    if concept is Concept.TOOLCHAIN:
        sentences += _describe_toolchain_marker(observation)
    elif concept is Concept.CODE:
        sentences.append("It is not a sequence that most programs have, nor one that recurs all through a program.")
    elif concept.verdict is Verdict.BEHAVIOUR:
        bears_on_security = 2 * counts.security_weight > concept_weights[concept]
        sentences.append("It bears on security." if bears_on_security else "Nothing marks it as bearing on security.")
    return FeatureClassification.from_shares(shares, Grade.OBSERVED, " ".join(sentences), bears_on_security)


def classify_histogram_cell(
    counts: HitCounts, all_files: FileCounts, rules: RuleBook, *, single_file: bool
) -> FeatureClassification:
    """Classify a histogram cell by the regions that supply its bytes.

    A byte frequency is no evidence of behaviour, so code and unstructured data both count as layout. With
    `single_file`, the reason omits file statistics.
    """
    weights: defaultdict[Concept, float] = defaultdict(float)
    for context, weight in counts.histogram_weights.items():
        is_text = context.role is HitRole.READABLE_STRING
        hit_shares = {Concept.TEXT: 1.0} if is_text else classify_hit(context, rules).concept_shares
        for concept, share in hit_shares.items():
            weights[concept if concept.verdict is Verdict.ARTIFACT else Concept.LAYOUT] += weight * share
    locations = _select_reported_locations(normalise_weights(counts.role_weights))
    sources = ", ".join(f"{description} ({share:.0%})" for description, share in locations)
    if single_file:
        reason = f"The bytes come from {sources}."
    else:
        reason = (
            f"It is above zero in {len(counts.files):,} of {len(all_files):,} files. With each file weighted by its "
            f"value, the bytes come from {sources}."
        )
    shares = normalise_weights(weights)
    if find_majority_concept(shares) is not Concept.UNKNOWN:
        return FeatureClassification.from_shares(shares, Grade.OBSERVED, reason)
    reason += " No kind of region supplies most of them, so it is a statistic of the whole file."
    return FeatureClassification.from_concept(Concept.LAYOUT, Grade.OBSERVED, reason)


def _find_code_exclusion_reason(counts: HitCounts, all_files: FileCounts) -> str | None:
    """Hits in a program's code are behaviour only if the sequence is distinctive. Return why it is not, or None."""
    code_files = counts.program_code_files
    if len(code_files) < MIN_FILES:
        return (
            f"It is in the own code of only {format_count(len(code_files), 'file')}, too few to distinguish a routine "
            "from a coincidence."
        )
    if 2 * counts.repeating_file_count > len(code_files):
        return "It recurs all through each program, as a compiler idiom does, so it shows no particular behaviour."
    # Also test within the files of one architecture or compiler, because other files could not contain the sequence.
    for marker in (ALL_FILES, *sorted(code_files.markers)):
        if marker and 2 * code_files.markers[marker] <= len(code_files):
            continue
        is_malicious = all_files.unpacked[marker, False] < MIN_FILES
        if is_malicious and marker:
            continue
        hit_count = code_files.unpacked[marker, is_malicious]
        file_count = all_files.unpacked[marker, is_malicious]
        common_share = COMMON_MALICIOUS_SHARE if is_malicious else COMMON_BENIGN_SHARE
        if file_count >= MIN_FILES and hit_count >= file_count * common_share:
            qualifier = (f" marked {marker}" if marker else "") + ("" if is_malicious else " not labelled malicious")
            return (
                f"It is in the code of {hit_count:,} of {file_count:,} unpacked files{qualifier}, too common to show a "
                "particular behaviour."
            )
    class_keys = [(ALL_FILES, False), (ALL_FILES, True)]
    if min(all_files.unpacked[key] for key in class_keys) >= MIN_FILES:
        benign_share, malicious_share = (code_files.unpacked[key] / all_files.unpacked[key] for key in class_keys)
        if max(benign_share, malicious_share) < MIN_CLASS_RATIO * min(benign_share, malicious_share):
            return (
                f"It is in the code of {benign_share:.0%} of the unpacked benign files and {malicious_share:.0%} of "
                "the malicious ones, so it shows little more than that the code is not hidden."
            )
    return None


def _find_stub_exclusion_reason(counts: HitCounts, all_files: FileCounts) -> str | None:
    """An unpacking stub shares its most frequent opcodes with every program, so those do not indicate packing."""
    hit_count, file_count = (
        files.unpacked[ALL_FILES, False] + files.unpacked[ALL_FILES, True] for files in (counts.files, all_files)
    )
    if file_count >= MIN_FILES and 2 * hit_count * all_files.packed_count >= counts.files.packed_count * file_count:
        return f"It is also in {hit_count:,} of {file_count:,} unpacked files, so it does not identify a stub."
    return None


def _find_fragment_exclusion_reason(counts: HitCounts) -> str | None:
    top_share = sum(islice(normalise_weights(counts.behaviour_string_weights).values(), TOP_STRING_COUNT))
    if counts.behaviour_string_weights and top_share < MIN_TOP_STRING_SHARE:
        return "It is a fragment of many different names, and identifies none of them."
    return None


def _select_reported_locations(shares: Mapping[str, float]) -> list[tuple[str, float]]:
    """Return the leading entries of `shares`, which is in descending order; at least one."""
    leading = list(islice(shares.items(), MAX_REPORTED_LOCATIONS))
    return [(description, share) for description, share in leading if share >= MIN_REPORTED_SHARE] or leading[:1]


def _describe_locations(weights: Mapping[str, float], single_file: bool) -> str:
    shares = normalise_weights(weights)
    if len(shares) == 1:
        return f"The hits lie in {next(iter(shares))}."
    clauses = [
        f"{min(share, 0.99):.0%} {'in' if rank else 'of the hits lie in'} {description}"
        for rank, (description, share) in enumerate(_select_reported_locations(shares))
    ]
    listing = " and ".join(filter(None, (", ".join(clauses[:-1]), clauses[-1])))
    return f"{listing}." if single_file else f"With each file weighted equally, {listing}."


def _describe_typical_hit(description: str, observation: Observation) -> list[str]:
    excerpt = next((excerpt for excerpt in observation.excerpts if excerpt.detail == description), None)
    predicate = excerpt and _describe_excerpt(excerpt)
    return [f"A typical hit {predicate}."] if predicate else []


def _describe_excerpt(excerpt: Excerpt) -> str | None:
    if field := excerpt.certificate:
        value = truncate_text(field.value)
        if field.value == field.oid:
            return f"is in the identifier {value}" + (f", which names the {field.oid_name}" if field.oid_name else "")
        name = field.oid_name or field.path.rpartition(".")[2].partition("[")[0].replace("_", " ")
        return f'is in the {field.kind} "{value}"' + (f" of the {name}" if name else "")
    if excerpt.string:
        return f'is in "{truncate_text(excerpt.string)}"'
    instructions = [line.text for line in excerpt.disassembly if line.in_hit]
    return f"reads {truncate_text('; '.join(instructions), 160)}" if instructions else None


def _describe_toolchain_marker(observation: Observation) -> list[str]:
    """Name a marker that nearly all files with a hit have, and that other files have less often."""
    candidates = [
        share
        for share in observation.marks
        if share.with_hit >= DOMINANT_SHARE
        and (share.mark == RICH_HEADER or share.with_hit - (share.without_hit or 0) >= 0.5)
    ]
    if not candidates or candidates[0].without_hit is None:
        return []
    share = min(candidates, key=lambda candidate: candidate.mark != RICH_HEADER)
    marker = f"a {RICH_HEADER}" if share.mark == RICH_HEADER else f"the mark {share.mark}"
    return [
        f"It comes with {marker} in {share.with_hit:.0%} of its files, against {share.without_hit:.0%} of the others."
    ]
