"""Accumulate the hits of one feature over all files, in memory that does not grow with the number of files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dehusk.core.sample import Sample
from dehusk.core.taxonomy import CATEGORIES, Concept, Verdict
from dehusk.evidence.located.search import FeatureHits, Hit
from dehusk.evidence.located.table_values import AgreementCounts
from dehusk.rules.locations import HitClassification, HitContext, HitRole
from dehusk.schema.observations import ToolchainMarkerShare

NO_SECTION = "(none)"
MAX_DISTINCT_NAMES = 2000  # strings and section names come from the samples, so their number is unbounded
MAX_CANDIDATE_EXCERPTS = 12  # for each context description
MAX_REPORTED_EXCERPTS = 4
MAX_REPORTED_MARKERS = 6
MIN_REPORTED_SHARE = 0.05
MIN_REPEATED_HITS = 8  # in one file's program code
ALL_FILES = ""  # a pseudo-marker that every file has

type HitClassifier = Callable[[HitContext], HitClassification]


class ExampleHit(NamedTuple):
    """A hit that may be excerpted for the report."""

    sample: Sample
    category: str
    hit: Hit


def _create_weights[K]() -> defaultdict[K, float]:
    return defaultdict(float)


class FileKind(NamedTuple):
    category: str
    packed: bool | None
    toolchain_markers: frozenset[str]


class FileCounts:
    """The counts of a set of files, by category, toolchain marker and packing. Read them after the last `add_file`."""

    def __init__(self) -> None:
        self._counts: Counter[FileKind] = Counter()

    def add_file(self, kind: FileKind) -> None:
        self._counts[kind] += 1

    def __len__(self) -> int:
        return self._counts.total()

    @cached_property
    def categories(self) -> Counter[str]:
        return self._count_by(lambda kind: [kind.category])

    @cached_property
    def markers(self) -> Counter[str]:
        return self._count_by(lambda kind: kind.toolchain_markers)

    @cached_property
    def packed_count(self) -> int:
        return self._count_by(lambda kind: [kind.packed])[True]

    @cached_property
    def unpacked(self) -> Counter[tuple[str, bool]]:
        """By (marker, is malicious)."""
        return self._count_by(
            lambda kind: [
                (marker, kind.category.endswith("M"))
                for marker in (ALL_FILES, *kind.toolchain_markers)
                if kind.packed is False
            ]
        )

    def _count_by[K](self, list_keys: Callable[[FileKind], Iterable[K]]) -> Counter[K]:
        totals: Counter[K] = Counter()
        for kind, count in self._counts.items():
            for key in list_keys(kind):
                totals[key] += count
        return totals


@dataclass
class HitCounts:
    """The totals of one feature. Each file with a hit has a weight of 1; for a histogram cell, the cell's value."""

    files: FileCounts = field(default_factory=FileCounts)  # that have the feature
    program_code_files: FileCounts = field(default_factory=FileCounts)  # with a hit in the program's code
    compressed_only_files: FileCounts = field(default_factory=FileCounts)  # with hits in compressed data only
    agreement: AgreementCounts = field(default_factory=AgreementCounts)
    hit_count: int = 0
    conclusive_file_count: int = 0
    repeating_file_count: int = 0  # with at least MIN_REPEATED_HITS
    region_weights: defaultdict[str, float] = field(default_factory=_create_weights)
    section_weights: defaultdict[str, float] = field(default_factory=_create_weights)
    role_weights: defaultdict[str, float] = field(default_factory=_create_weights)  # by context description
    string_weights: defaultdict[str, float] = field(default_factory=_create_weights)
    histogram_weights: defaultdict[HitContext, float] = field(default_factory=_create_weights)
    examples: dict[str, list[ExampleHit]] = field(default_factory=dict)  # by context description
    # From conclusive hits only.
    concept_weights: defaultdict[tuple[str, Concept], float] = field(default_factory=_create_weights)
    behaviour_string_weights: defaultdict[str, float] = field(default_factory=_create_weights)
    security_weight: float = 0.0

    def add_hits(
        self, sample: Sample, kind: FileKind, hits: FeatureHits, classify_hit: HitClassifier
    ) -> dict[Concept, float]:
        """Add the `hits` in the file `sample`, and return the concept shares of the conclusive ones."""
        self.files.add_file(kind)
        hit_count = hits.contexts.total()
        self.hit_count += hit_count
        for context, count in hits.contexts.items():
            self.region_weights[context.location.label] += count / hit_count
            self.role_weights[context.description] += count / hit_count
        for section, count in hits.sections.items():
            self.section_weights[NO_SECTION if section is None else section] += count / hit_count
        for text in dict.fromkeys(context.text for context in hits.contexts if context.text):
            self.string_weights[text] += 1
        for description, hit in hits.first_hits.items():
            if len(examples := self.examples.setdefault(description, [])) < MAX_CANDIDATE_EXCERPTS:
                examples.append(ExampleHit(sample, kind.category, hit))
        file_shares = self._add_concept_weights(kind, hits, classify_hit)
        for weights in (self.section_weights, self.string_weights, self.behaviour_string_weights):
            if len(weights) > MAX_DISTINCT_NAMES:
                for name in list(sort_weights(weights))[MAX_DISTINCT_NAMES // 2 :]:
                    del weights[name]
        return file_shares

    def _add_concept_weights(
        self, kind: FileKind, hits: FeatureHits, classify_hit: HitClassifier
    ) -> dict[Concept, float]:
        conclusive = {context: count for context, count in hits.contexts.items() if not context.is_inconclusive}
        if not conclusive:
            if all(context.role is None for context in hits.contexts):
                self.compressed_only_files.add_file(kind)
            return {}
        self.conclusive_file_count += 1
        file_shares: defaultdict[Concept, float] = defaultdict(float)
        conclusive_count = sum(conclusive.values())
        if code_hit_count := sum(
            count for context, count in conclusive.items() if context.role is HitRole.PROGRAM_CODE
        ):
            self.program_code_files.add_file(kind)
            self.repeating_file_count += code_hit_count >= MIN_REPEATED_HITS
        for context, count in conclusive.items():
            classification = classify_hit(context)
            for concept, share in classification.concept_shares.items():
                weight = share * count / conclusive_count
                self.concept_weights[context.description, concept] += weight
                file_shares[concept] += weight
                if concept.verdict is Verdict.BEHAVIOUR and concept is not Concept.CODE:
                    self.security_weight += weight * classification.bears_on_security
                    self.behaviour_string_weights[(context.text or context.library).lower()] += weight
        return file_shares

    def select_examples(self) -> list[ExampleHit]:
        """Return one hit for each frequent context, then more of the most frequent one from other categories."""
        descriptions = [
            description
            for rank, (description, share) in enumerate(normalise_weights(self.role_weights).items())
            if share >= MIN_REPORTED_SHARE or rank == 0
        ]

        def rank_examples(description: str) -> list[ExampleHit]:
            examples = self.examples[description]
            library_counts = Counter(example.hit.context.library for example in examples)  # a DLL has no string weight

            def get_frequency(example: ExampleHit) -> tuple[float, int]:
                context = example.hit.context
                return self.string_weights.get(context.text or context.library, 0), library_counts[context.library]

            return sorted(examples, key=get_frequency, reverse=True)

        selected = [rank_examples(description)[0] for description in descriptions[: MAX_REPORTED_EXCERPTS - 1]]
        shown_categories = {example.category for example in selected[:1]}
        for example in rank_examples(descriptions[0]) if descriptions else ():
            if example.category not in shown_categories:
                selected.append(example)
                shown_categories.add(example.category)
        return selected[:MAX_REPORTED_EXCERPTS]

    def select_marker_shares(self, all_files: FileCounts) -> tuple[ToolchainMarkerShare, ...]:
        """Return the toolchain markers that most files with the feature have, or that separate them from the rest."""
        other_file_count = len(all_files) - len(self.files)
        shares = [
            ToolchainMarkerShare(
                mark=marker,
                with_hit=self.files.markers[marker] / len(self.files),
                without_hit=(count - self.files.markers[marker]) / other_file_count if other_file_count else None,
            )
            for marker, count in sorted(all_files.markers.items() if self.files else ())
        ]

        def compute_contrast(share: ToolchainMarkerShare) -> float:
            return 0.0 if share.without_hit is None else abs(share.with_hit - share.without_hit)

        selected = [share for share in shares if share.with_hit >= 0.5 or compute_contrast(share) >= 0.2]
        selected.sort(key=lambda share: (share.with_hit < 0.5, -compute_contrast(share)))
        return tuple(selected[:MAX_REPORTED_MARKERS])


def sort_weights[K](weights: Mapping[K, float]) -> dict[K, float]:
    """Sort by descending weight, rounded so that summation order has no effect, and then by key."""
    return dict(sorted(weights.items(), key=lambda item: (-round(item[1], 9), str(item[0]))))


def normalise_weights[K](weights: Mapping[K, float]) -> dict[K, float]:
    """Return the positive weights as shares of the total, in descending order."""
    total = sum(weights.values())
    return {key: weight / total for key, weight in sort_weights(weights).items() if weight > 0}


def order_by_category(counts: Mapping[str, int], categories: Iterable[str]) -> dict[str, int]:
    """Return the count of each of `categories`, 0 if absent from `counts`, in the order of CATEGORIES."""
    requested = set(categories)
    return {category: counts.get(category, 0) for category in CATEGORIES if category in requested}
