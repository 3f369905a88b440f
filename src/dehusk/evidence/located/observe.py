"""Search a set of files for features, and classify each feature by the locations of its hits."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Family, Feature
from dehusk.core.sample import Sample, shuffle_samples
from dehusk.core.taxonomy import get_category
from dehusk.evidence.located.cell_counts import CellCounts
from dehusk.evidence.located.classification import (
    DOMINANT_SHARE,
    MIN_FILES,
    classify_histogram_cell,
    classify_located_feature,
    is_mostly_inconclusive,
    is_payload_marker,
    list_exclusions,
)
from dehusk.evidence.located.excerpts import create_hit_excerpts
from dehusk.evidence.located.hit_context import is_import_feature
from dehusk.evidence.located.hit_counts import (
    ExampleHit,
    FileCounts,
    FileKind,
    HitCounts,
    normalise_weights,
    order_by_category,
    sort_weights,
)
from dehusk.evidence.located.libraries import learn_library_fingerprints
from dehusk.evidence.located.row_imports import RowImports
from dehusk.evidence.located.row_shares import RowShares
from dehusk.evidence.located.search import FileSearcher, SearchResult
from dehusk.evidence.located.table_values import TableValues, is_value_present
from dehusk.features.ember.locator import is_histogram_cell, is_import_bucket
from dehusk.pe.signatures import get_signatures_digest
from dehusk.rules.book import RuleBook
from dehusk.rules.locations import classify_hit
from dehusk.runtime.isolation import Failure, map_isolated, share_workers
from dehusk.runtime.progress import track_progress
from dehusk.schema.findings import FeatureClassification
from dehusk.schema.observations import Excerpt, FileCoverage, Observation, ReproductionCheck, SkippedFile

MAX_DISAGREEING_SHARE = 0.1  # of the rows in which the table or the file has the feature
MAX_REPORTED_STRINGS = 5
CODE_FAMILIES = (Family.IMPORT, Family.DLL, Family.OPCODE, Family.NGRAM, Family.STRING)
CLASS_NAMES = {"B": "benign", "M": "malicious"}  # by the last letter of a category
PACKING_BY_CATEGORY = {get_category(label, packed): packed for label in (False, True) for packed in (False, True)}


@dataclass(frozen=True)
class ObservedFeatures:
    """The dictionaries are keyed by feature name."""

    observations: dict[str, Observation]  # for each observable feature
    judgements: dict[str, FeatureClassification]  # only where the files support one; unknown if no concept dominates
    coverage: FileCoverage
    row_imports: dict[str, RowImports]  # for each import feature whose files do not contradict the table
    row_shares: dict[str, RowShares]  # for each other feature in `judgements`, except one that marks a payload
    builds: dict[int, str]  # by table row, where its file shows the toolchain


@share_workers()
def observe(
    features: Sequence[Feature],
    samples: Sequence[Sample],
    *,
    rules: RuleBook,
    table: TableValues | None = None,
    workers: int | None = None,
    single_file: bool = False,
    library_fingerprints: Array | None = None,
) -> ObservedFeatures:
    """Locate `features` in `samples`. Each file is read once; some benign ones and the excerpted ones are read again.

    With `table`, only files that match a row are counted, and the row determines the file's category. `workers` is the
    number of worker processes, by default one for each core. With `single_file`, reasons omit statistics over files.
    `library_fingerprints` is the result of `learn_library_fingerprints`, if the caller has it.
    """
    distinct_features = list({feature.name: feature for feature in features}.values())
    get_signatures_digest()  # rejects a malformed signature file once, instead of failing on every sample
    samples = shuffle_samples(samples)
    can_hit_code = any(feature.family in CODE_FAMILIES or is_import_bucket(feature) for feature in distinct_features)
    if can_hit_code and library_fingerprints is None:
        library_fingerprints = learn_library_fingerprints(samples, table, workers)
    searcher = FileSearcher(
        distinct_features,
        table.algorithms if table else (),
        table.feature_set if table else None,
        library_fingerprints,
    )
    aggregator = _HitAggregator(searcher.features, searcher.field_names, rules, table)
    results = map_isolated(searcher, samples, workers=workers)
    for sample, result in track_progress(results, "Locating features", len(samples)):
        aggregator.add_result(sample, result)
    aggregator.cell_counts.store_totals()

    examples = [counts.select_examples() for counts in aggregator.hit_counts]
    excerpts = _create_excerpts(examples, library_fingerprints, workers)
    all_files, observations, classifications, row_shares = aggregator.all_files, {}, {}, {}
    for index, (feature, counts) in enumerate(zip(searcher.features, aggregator.hit_counts, strict=True)):
        observation = observations[feature.name] = aggregator.build_observation(feature, counts, excerpts[index])
        if observation.withheld is not None:
            continue
        classifications[feature.name] = (
            classify_histogram_cell(counts, all_files, rules, single_file=single_file)
            if is_histogram_cell(feature)
            else classify_located_feature(feature, counts, all_files, observation, single_file=single_file)
        )
        if index in aggregator.row_shares and not is_payload_marker(counts, all_files):
            row_shares[feature.name] = aggregator.row_shares[index]
            for sources, target, _ in list_exclusions(feature, counts, all_files):
                row_shares[feature.name].move_concepts(sources, target)
    row_imports = {
        name: imports
        for name, imports in aggregator.row_imports.items()
        if observations[name].reproduction.status == "reproduced"
    }
    coverage = aggregator.build_coverage()
    return ObservedFeatures(observations, classifications, coverage, row_imports, row_shares, aggregator.builds)


def _create_excerpts(
    examples: Sequence[Sequence[ExampleHit]], library_fingerprints: Array | None, workers: int | None
) -> list[list[Excerpt]]:
    """Return the excerpts of each list of `examples`, without those whose file can no longer be read."""
    examples_by_file: dict[str, list[ExampleHit]] = {}
    for example in chain.from_iterable(examples):
        examples_by_file.setdefault(str(example.sample.path), []).append(example)
    requests = [(members[0].sample, [example.hit for example in members]) for members in examples_by_file.values()]
    results = map_isolated(partial(create_hit_excerpts, library_fingerprints), requests, workers=workers)
    excerpts = {
        (sample.path, hit): excerpt
        for (sample, hits), result in results
        if not isinstance(result, Failure)
        for hit, excerpt in zip(hits, result, strict=True)
    }
    return [
        [
            excerpts[sample.path, hit].replace_fields(file=sample.name, category=category)
            for sample, category, hit in members
            if (sample.path, hit) in excerpts
        ]
        for members in examples
    ]


class _HitAggregator:
    """Accumulates the search results of all files, in the parent process."""

    def __init__(
        self, features: list[Feature], field_names: set[str], rules: RuleBook, table: TableValues | None
    ) -> None:
        self.hit_counts = [HitCounts() for _ in features]
        self.cell_counts = CellCounts(self.hit_counts)
        self.all_files = FileCounts()
        self.builds: dict[int, str] = {}
        self.row_shares: defaultdict[int, RowShares] = defaultdict(partial(RowShares, len(table.ids) if table else 0))
        self._features, self._field_names = features, field_names
        self._table = table
        self._classify_hit = lru_cache(1 << 14)(partial(classify_hit, rules=rules))
        self._is_row_matched = np.zeros(len(table.ids) if table else 0, bool)
        self.row_imports = {
            feature.name: RowImports(len(table.ids), self._classify_hit)
            for feature in features
            if table and is_import_feature(feature)
        }
        self._matched_row_counts: Counter[str] = Counter()  # by category
        self._read_file_counts: Counter[str] = Counter()  # by category
        self._skipped_files: list[SkippedFile] = []
        self._unmatched_file_count = self._checked_label_count = self._contradicted_label_count = 0

    def add_result(self, sample: Sample, result: SearchResult | Failure) -> None:
        if isinstance(result, Failure):
            self._skipped_files.append(SkippedFile(file=sample.name, reason=result.reason))
            return
        table = self._table
        rows = table.find_rows((*result.digests, sample.name)) if table else []
        category = table.categories[rows[0]] if table and rows else sample.category
        self._read_file_counts[category] += 1
        packing_label = PACKING_BY_CATEGORY.get(category, sample.packed)
        if packing_label is not None and result.packed is not None:
            self._checked_label_count += 1
            self._contradicted_label_count += packing_label != result.packed
        if table:
            self._unmatched_file_count += not rows
            if not rows or self._is_row_matched[rows[0]]:  # no row, or a duplicate of an earlier file
                return
            self._is_row_matched[rows] = True
            if result.build:
                self.builds |= dict.fromkeys(rows, sys.intern(result.build))
            self._matched_row_counts.update(table.categories[row] for row in rows)

        kind = FileKind(category, result.packed, result.toolchain_markers)
        self.all_files.add_file(kind)
        if result.cell_hits:
            self.cell_counts.add_hits(sample, category, result.cell_hits)
        for index, (feature, counts) in enumerate(zip(self._features, self.hit_counts, strict=True)):
            if hits := result.hits.get(index):
                file_shares = counts.add_hits(sample, kind, hits, self._classify_hit)
                if file_shares and rows and feature.name not in self.row_imports:
                    self.row_shares[index].set_shares(rows, file_shares)
            elif is_value_present(result.values.get(index)):
                counts.files.add_file(kind)
            if row_imports := self.row_imports.get(feature.name):
                row_imports.add_file(rows, hits.contexts if hits else ())
            if table and (column := table.values.get(feature.name)) is not None:
                file_value, table_value = result.values.get(index, bool(hits)), column.item(rows[0])
                if row_imports and is_import_bucket(feature) and isinstance(table_value, float):
                    # Only the sign, which rescaling preserves. The opposite sign comes from different names.
                    file_value, table_value = np.sign([file_value, table_value]).tolist()
                counts.agreement.add_row(file_value, table_value, is_presence=index not in result.values)

    def build_observation(self, feature: Feature, counts: HitCounts, excerpts: Sequence[Excerpt]) -> Observation:
        agreement, categories = counts.agreement, self.all_files.categories
        is_contradicted = agreement.disagreeing_count > MAX_DISAGREEING_SHARE * agreement.present_count
        reproduction = ReproductionCheck(
            status="no table" if not agreement.compared_count else "contradicted" if is_contradicted else "reproduced",
            compared=agreement.compared_count,
            agreeing=agreement.agreeing_count,
        )
        strings = islice(sort_weights(counts.string_weights).items(), MAX_REPORTED_STRINGS)
        return Observation(
            searched=order_by_category(categories, categories),
            with_hits=order_by_category(counts.files.categories, categories),
            hits=counts.hit_count,
            reproduction=reproduction,
            regions=normalise_weights(counts.region_weights),
            sections=normalise_weights(counts.section_weights),
            roles=normalise_weights(counts.role_weights),
            strings={text: int(file_count) for text, file_count in strings},
            excerpts=tuple(excerpts),
            marks=counts.select_marker_shares(self.all_files),
            withheld=self._find_table_mismatch_reason(feature, counts, is_contradicted)
            or self._find_uninformative_reason(feature, counts),
        )

    def build_coverage(self) -> FileCoverage:
        table = self._table
        return FileCoverage(
            read=order_by_category(self._read_file_counts, self._read_file_counts),
            skipped=tuple(sorted(self._skipped_files, key=lambda skipped: skipped.file)),
            rows=order_by_category(table.category_counts, table.category_counts) if table else None,
            rows_with_file=order_by_category(self._matched_row_counts, table.category_counts) if table else None,
            files_without_row=self._unmatched_file_count,
            packing_labels_checked=self._checked_label_count,
            packing_labels_contradicted=self._contradicted_label_count,
        )

    def _find_table_mismatch_reason(self, feature: Feature, counts: HitCounts, is_contradicted: bool) -> str | None:
        """Return why the files are not representative of the table, or None."""
        table, agreement = self._table, counts.agreement
        if table is None:
            return None
        if not self.all_files:
            return "No file could be matched to a row of the table, by its SHA-256, SHA-1, MD5 or name."
        if is_contradicted:
            return (
                f"The files do not reproduce the table: they differ in {agreement.disagreeing_count:,} of the "
                f"{agreement.present_count:,} rows where either has this feature."
            )
        for suffix, class_name in CLASS_NAMES.items():
            row_count, matched_count = (
                sum(count for category, count in category_counts.items() if category.endswith(suffix))
                for category_counts in (table.category_counts, self._matched_row_counts)
            )
            if matched_count < min(row_count, MIN_FILES):
                return (
                    f"Only {matched_count:,} of the table's {row_count:,} {class_name} rows have a file, too few to "
                    "represent them."
                )
        column, file_count = table.values.get(feature.name), len(counts.files)
        if column is not None and feature.name not in self._field_names and file_count < MIN_FILES:
            row_count = sum(is_value_present(value) and value == value for value in column)
            if 2 * file_count < row_count:
                return f"Only {file_count} of the {row_count:,} rows that have this feature have a file to show it."
        return None

    def _find_uninformative_reason(self, feature: Feature, counts: HitCounts) -> str | None:
        """Return why the hits add no information to the feature's name, or None."""
        file_count = len(counts.files)
        if feature.name in self._field_names or feature.family is Family.EXPORT:
            return "It is always read from the same structure, so where it lies adds nothing to its name."
        if not file_count:
            return f"It is in none of the {len(self.all_files):,} files that were searched."
        if is_histogram_cell(feature):
            return None
        if is_import_bucket(feature) and file_count > DOMINANT_SHARE * len(self.all_files):
            return "Nearly every file fills this bucket, so most hits say nothing of the names in which files differ."
        if is_mostly_inconclusive(counts) and not is_payload_marker(counts, self.all_files):
            return (
                f"In {file_count - counts.conclusive_file_count:,} of its {file_count:,} files it lies only in "
                "compressed data, where short patterns occur by chance, or among the imports that a packer keeps."
            )
        return None
