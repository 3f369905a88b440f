"""The concept of a column for one pair of a flagged and an unflagged row.

A column can mean different things in different rows. An import belongs to the unpacking stub in a packed file and to
the program in an unpacked one, and its absence is an effect of packing only in a packed file. Nothing here depends on
a score, only on which row of a pair is flagged.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.feature import Family, Feature
from dehusk.core.matrix import NO_LEVEL
from dehusk.core.taxonomy import CONCEPTS, Concept, Verdict
from dehusk.evidence.associations import MIN_CATEGORY_ROWS, MIN_STANDARD_ERRORS, MIN_UNKNOWN_DIFFERENCE
from dehusk.evidence.column_classifier import OPCODE_FREQUENCY_SHARES, ColumnClassifier, ConceptShares
from dehusk.evidence.import_shares import ImportShares
from dehusk.evidence.located.hit_context import is_import_feature
from dehusk.evidence.located.observe import ObservedFeatures
from dehusk.features.ember.locator import is_import_bucket
from dehusk.pe.regions.spans import Region
from dehusk.schema.findings import find_majority_concept

PACKING_INDEX = CONCEPTS.index(Concept.PACKING)
# A feature of these families is something that a file contains, so packing can add or remove it.
CONTENT_FAMILIES = {Family.NGRAM, Family.STRING, Family.OPCODE, Family.IMPORT, Family.DLL, Family.EXPORT}
MIN_PACKER_CORRELATION = 0.8  # phi with the packing label, from which a column is a proxy for it
MIN_PACKER_SUPPORT = 5  # packed rows, and unpacked rows
# A packer writes a new section table, import table and payload, and so determines these columns.
REWRITTEN_FAMILIES = {Family.SECTION, Family.HISTOGRAM}
REWRITTEN_FIELDS = {
    *("code_size", "data_size", "uninitialised_size", "image_size", "headers_size", "section_count"),
    *("entry_point", "code_base", "data_base", "import_directory", "debug_directory", "other_directory"),
    *("dll_count", "import_count", "file_entropy", "string_statistic", "parser_warning"),
}
COMPRESSED_REGIONS = (Region.CODE, Region.DATA, Region.IMPORTS)  # the headers, resources and overlay survive packing
SPECIFIC_ARTIFACTS = {Concept.CERTIFICATE, Concept.TEXT}
STRUCTURE_FAMILIES = {Family.HEADER, Family.SECTION, Family.DIRECTORY, Family.RESOURCE, Family.GENERIC}
MAX_BATCH_ENTRIES = 1 << 17  # columns times pairs
_STATE_COUNT = 36  # of a pair in one column: three values of `packed` for each row, and two flags

# (table column, (pairs,) the row of each pair that has the feature) -> (pairs, concepts) shares, or None if no row
# has its own. A line of zeros keeps the column's shares. It is called for imports, DLLs and import buckets.
type RowShareSource = Callable[[int, Array], Array | None]
ROW_SHARE_SOURCES: list[Callable[[ColumnClassifier], RowShareSource]] = [ImportShares]


class AttributeEffect(NamedTuple):
    """The presence of each column in rows without and with a boolean attribute, averaged over strata."""

    presence_without: Array  # (table columns,)
    presence_with: Array  # (table columns,)
    is_significant: Array  # (table columns,)
    is_measured: bool  # whether any stratum has enough rows of both kinds

    def compute_attributable_fractions(self, column: int) -> tuple[float, float]:
        """Return the fractions of presence and of absence, in rows with the attribute, that the attribute causes."""
        if not self.is_significant[column]:
            return 0.0, 0.0
        without, with_attribute = self.presence_without[column], self.presence_with[column]
        return (1 - without / with_attribute, 0.0) if with_attribute > without else (0.0, 1 - with_attribute / without)


class _ColumnTraits(NamedTuple):
    """What decides how packing changes a column's shares. For several entries, each field is an (entries,) array."""

    is_content: Any
    is_import: Any
    is_bucket: Any  # feature hashing gives each of its tokens a sign
    is_associated: Any  # with packing
    is_packing: Any  # over the whole table
    is_rewritten: Any
    is_specific: Any  # the files show it mostly in one of SPECIFIC_ARTIFACTS
    marks_signature: Any  # an entropy that a signature raises, as high-entropy data in the overlay
    unpacked_index: Any  # into CONCEPTS, from `choose_unpacked_concept`
    added_fraction: Any
    removed_fraction: Any


class PairClassifier:
    """Classifies the columns of `classifier` pair by pair.

    `located_shares` replace a column's shares from its name. A column in `fixed_concepts` never depends on the pair.
    `observed` is what the files show, if there are any.
    """

    def __init__(
        self,
        classifier: ColumnClassifier,
        located_shares: Mapping[int, ConceptShares],
        fixed_concepts: Mapping[int, Concept],
        observed: ObservedFeatures | None = None,
    ) -> None:
        self._classifier, self._dataset = classifier, classifier.dataset
        self._shares = {**classifier.named_shares, **located_shares}
        self._located_columns = set(located_shares)  # their call sites say more than the row's other columns
        self._fixed_concepts = {**fixed_concepts, **classifier.overridden_concepts}
        self._row_imports = observed.row_imports if observed else {}
        self._row_shares = observed.row_shares if observed else {}
        self._observations = observed.observations if observed else {}
        self._traits: dict[int, _ColumnTraits | None] = {}
        self._packed, self._signed = (self._get_attribute_values(name) for name in ("packed", "signed"))

    def classify_pairs(
        self,
        flagged_rows: Array,
        unflagged_rows: Array,
        rng: np.random.Generator,
        concepts: Mapping[int, Concept],
        columns: Sequence[int],
    ) -> dict[int, Array]:
        """Draw a concept for each of `columns` and each pair; see `Evidence.classify_pairs`."""
        # One draw for each pair, shared by all columns, so that columns with equal shares stay in one concept.
        draws = rng.random(len(flagged_rows))
        variable_columns = [column for column in columns if self._get_traits(column)]
        concept_indices = {}
        for batch in split_into_batches(len(variable_columns), len(flagged_rows), MAX_BATCH_ENTRIES):
            batch_columns = variable_columns[batch]
            values = self._read_values(batch_columns, flagged_rows, unflagged_rows)
            differs = (values[0] != values[1]) & ~np.isnan(values).all(axis=0)
            column_shares = [
                {concepts[column]: 1.0} if self._is_unknown(column) else self._shares[column]  # its proxies may decide
                for column in batch_columns
            ]
            shares, indices = self._compute_shares(
                batch_columns, column_shares, flagged_rows, unflagged_rows, values, differs
            )
            cumulative = shares.T.cumsum(axis=0)
            thresholds = np.broadcast_to(draws, differs.shape)[differs] * cumulative[-1].take(indices)
            drawn = np.zeros(len(indices), np.int8)
            for concept_cumulative in cumulative:
                drawn += concept_cumulative.take(indices) <= thresholds
            defaults = np.array([[CONCEPTS.index(concepts[column])] for column in batch_columns], np.int8)
            by_column = defaults.repeat(len(flagged_rows), axis=1)
            by_column[differs] = drawn
            for position in np.flatnonzero((by_column != defaults).any(axis=1)).tolist():
                concept_indices[batch_columns[position]] = by_column[position]
        return concept_indices

    def compute_mean_shares(
        self, column: int, flagged_rows: Array, unflagged_rows: Array, weights: Array | None = None
    ) -> dict[Concept, float] | None:
        """Return the mean shares of `column` over pairs with (pairs,) `weights`; None if no pair can change them."""
        if not len(flagged_rows) or not self._get_traits(column):
            return None
        values = self._read_values([column], flagged_rows, unflagged_rows)
        shares, indices = self._compute_shares(
            [column], [self._shares[column]], flagged_rows, unflagged_rows, values, np.ones(values.shape[1:], bool)
        )
        means = np.average(shares[indices], axis=0, weights=weights)
        return {CONCEPTS[index]: float(means[index]) for index in np.argsort(-means, kind="stable") if means[index] > 0}

    def _read_values(self, columns: Sequence[int], flagged_rows: Array, unflagged_rows: Array) -> Array:
        """Return (2, columns, pairs): the values in the flagged rows, and in the unflagged rows."""
        return np.stack([self._dataset.table.read_numbers(columns, rows) for rows in (flagged_rows, unflagged_rows)])

    def _is_unknown(self, column: int) -> bool:
        return self._classifier.concepts[column] is Concept.UNKNOWN and self._shares[column] == {Concept.UNKNOWN: 1.0}

    def _get_traits(self, column: int) -> _ColumnTraits | None:
        """Return the traits of `column`, or None if no pair can change its shares."""
        if column not in self._traits:
            self._traits[column] = self._build_traits(column) if self._is_variable(column) else None
        return self._traits[column]

    def _build_traits(self, column: int) -> _ColumnTraits:
        feature, shares, marks_signature = self._classifier.get_feature(column), self._shares[column], False
        if _is_entropy(feature):
            effect = self._signing_effect
            difference = effect.presence_with[column] - effect.presence_without[column]
            marks_signature = effect.is_significant[column] and difference >= MIN_UNKNOWN_DIFFERENCE
        is_frequency = feature.family is Family.OPCODE and shares == OPCODE_FREQUENCY_SHARES
        return _ColumnTraits(
            (feature.family in CONTENT_FAMILIES or is_import_bucket(feature)) and not is_frequency,
            is_import_feature(feature),
            is_import_bucket(feature),
            self._packing_effect.is_significant[column],
            self._classifier.concepts[column] is Concept.PACKING,
            column in self._rewritten_columns,
            column in self._located_columns and find_majority_concept(shares) in SPECIFIC_ARTIFACTS,
            marks_signature,
            CONCEPTS.index(choose_unpacked_concept(feature)),
            *self._packing_effect.compute_attributable_fractions(column),
        )

    def _is_variable(self, column: int) -> bool:
        if column in self._fixed_concepts or column not in self._shares:
            return False
        shares = self._shares[column]
        concept = find_majority_concept(shares)
        if len(shares) > 1 or concept is Concept.PACKING or column in self._rewritten_columns:
            return True
        effect = self._packing_effect
        if concept.verdict is Verdict.BEHAVIOUR and (effect.is_significant[column] or not effect.is_measured):
            return True
        if concept is Concept.UNKNOWN and self._classifier.concepts[column] is Concept.PACKING:
            return True
        return bool(self._row_share_sources) and is_import_feature(self._classifier.get_feature(column))

    def _compute_shares(
        self,
        columns: Sequence[int],
        column_shares: Sequence[ConceptShares],
        flagged_rows: Array,
        unflagged_rows: Array,
        values: Array,
        mask: Array,
    ) -> tuple[Array, Array]:
        """Return (lines, concepts) shares that each sum to 1, and the index of a line for each entry of `mask`.

        `mask` is (columns, pairs), and its entries are the true elements in row-major order. `values` is from
        `_read_values`, and is overwritten. Entries of one column in which the pair has the same state share a line.
        """
        traits = _ColumnTraits(*map(np.array, zip(*(self._traits[column] for column in columns), strict=True)))
        values[np.isnan(values)] = 0
        values[:, traits.is_bucket] = np.abs(values[:, traits.is_bucket])
        is_present = (values[0] > values[1])[mask]  # else the flag comes from the feature's absence
        entry_counts = mask.sum(axis=1)
        positions = np.repeat(np.arange(len(columns)), entry_counts)
        pairs = np.flatnonzero(mask) - positions * mask.shape[1]
        # By `is_present`, and then by pair: the row with the higher value, and the other row.
        holder_rows, other_rows = np.r_[unflagged_rows, flagged_rows], np.r_[flagged_rows, unflagged_rows]
        is_signature = (self._signed[holder_rows] == 1) & (self._signed[other_rows] == 0)
        packing_states = 3 * self._packed[holder_rows] + self._packed[other_rows] + 4
        states = 4 * packing_states + 2 * is_signature + np.repeat([0, 1], len(flagged_rows))
        cases = pairs + is_present * len(flagged_rows)
        keys, key_count = positions * _STATE_COUNT + states.take(cases), len(columns) * _STATE_COUNT

        row_shares, stops = [np.empty((0, len(CONCEPTS)))], entry_counts.cumsum().tolist()
        for column, start, stop, is_import in zip(columns, [0, *stops], stops, traits.is_import, strict=False):
            if start < stop and (is_import or column in self._located_columns):
                column_cases = cases[start:stop]
                shares = self._compute_row_shares(column, holder_rows[column_cases], other_rows[column_cases])
                if shares is not None:
                    own_entries = np.flatnonzero(shares.any(axis=1))
                    keys[start + own_entries] = np.arange(key_count, key_count + len(own_entries))
                    key_count += len(own_entries)
                    row_shares.append(shares[own_entries])
        entries = np.full(key_count, -1)
        entries[keys] = np.arange(len(keys))
        indices, entries = ((entries >= 0).cumsum() - 1).take(keys), entries[entries >= 0]
        shares = np.array([_to_vector(tuple(item.items())) for item in column_shares])[positions[entries]]
        own_shares = np.concatenate(row_shares)
        shares[len(shares) - len(own_shares) :] = own_shares
        self._apply_packing(
            shares,
            _ColumnTraits(*(field[positions[entries]] for field in traits)),
            flagged_rows[pairs[entries]],
            unflagged_rows[pairs[entries]],
            is_present[entries],
            is_signature[cases[entries]],
        )
        return shares, indices

    def _compute_row_shares(self, column: int, holder_rows: Array, other_rows: Array) -> Array | None:
        """Return the (pairs, concepts) shares that the rows give `column`; zeros or None where they give none."""
        feature, candidates = self._classifier.get_feature(column), []
        if column not in self._located_columns and is_import_feature(feature):
            candidates += [source(column, holder_rows) for source in self._row_share_sources]
        if row_imports := self._row_imports.get(feature.name):
            candidates.append(row_imports.compute_pair_shares(holder_rows, other_rows))
        elif located_rows := self._row_shares.get(feature.name):  # in a packed file, `_apply_packing` decides
            candidates.append(located_rows.get_shares(holder_rows) * (self._packed[holder_rows, None] == 0))
        shares = None
        for later in candidates:
            if later is not None:
                shares = later if shares is None else np.where(later.any(axis=1, keepdims=True), later, shares)
        return shares

    def _apply_packing(
        self,
        shares: Array,
        traits: _ColumnTraits,
        flagged_rows: Array,
        unflagged_rows: Array,
        is_present: Array,
        is_signature: Array,
    ) -> None:
        """Adjust the (entries, concepts) `shares` in place, for which row of each entry's pair is packed."""
        flagged_packed, unflagged_packed = self._packed[flagged_rows], self._packed[unflagged_rows]
        holder_packed = np.where(is_present, flagged_packed, unflagged_packed)
        is_pair_unpacked = (flagged_packed == 0) & (unflagged_packed == 0)
        differs_in_packing = flagged_packed + unflagged_packed == 1
        has_packing_share = shares[:, PACKING_INDEX] > 0
        is_packing = np.where(traits.is_content, holder_packed == 1, differs_in_packing & traits.is_associated)
        is_holder_cleared = traits.is_content & (holder_packed == 0) & (shares[:, PACKING_INDEX] < 1)
        # A few hits in a stub do not make packing of a feature that the files show mostly in the signature, say.
        shares[has_packing_share & is_packing & ~traits.is_specific] = _UNIT_VECTORS[PACKING_INDEX]

        is_withdrawn = has_packing_share & (is_pair_unpacked | is_holder_cleared)
        remaining = shares[is_withdrawn] * (1 - _UNIT_VECTORS[PACKING_INDEX])
        is_empty = ~remaining.any(axis=1)
        remaining[is_empty] = _UNIT_VECTORS[traits.unpacked_index[is_withdrawn][is_empty]]
        shares[is_withdrawn] = remaining / remaining.sum(axis=1, keepdims=True)
        shares[is_withdrawn & traits.marks_signature & is_signature] = _to_vector(((Concept.CERTIFICATE, 1),))

        # Packing also adds and removes features whose name does not suggest it.
        is_added, is_removed = holder_packed == 1, ~is_present & (flagged_packed == 1)
        caused_fraction = np.maximum(is_added * traits.added_fraction, is_removed * traits.removed_fraction)
        _move_shares(shares, _BEHAVIOUR_MASK, Concept.PACKING, caused_fraction)
        _move_shares(shares, _UNKNOWN_MASK, Concept.PACKING, traits.is_packing & (caused_fraction > 0))
        is_hidden = traits.is_import & is_removed & (unflagged_packed == 0)  # a runtime's imports like any others
        hidden_fraction = traits.removed_fraction if self._packing_effect.is_measured else 1.0
        _move_shares(shares, _TOOLCHAIN_MASK, Concept.PACKING, is_hidden * hidden_fraction)
        is_rewritten = traits.is_rewritten & differs_in_packing & (~traits.is_content | (holder_packed == 0))
        _move_shares(shares, _REWRITTEN_MASK, Concept.PACKING, is_rewritten)
        if not self._packing_effect.is_measured:  # packing or the program may cause the absence
            _move_shares(shares, _BEHAVIOUR_MASK, Concept.UNKNOWN, is_removed & (unflagged_packed != 1))

    @cached_property
    def _row_share_sources(self) -> list[RowShareSource]:
        return [create_source(self._classifier) for create_source in ROW_SHARE_SOURCES]

    @cached_property
    def _packing_effect(self) -> AttributeEffect:
        return self._measure_effect(self._packed)

    @cached_property
    def _rewritten_columns(self) -> set[int]:
        """The proxies for packing whose bytes a packer writes or compresses, so that it causes the correlation."""
        sample = self._classifier.sample
        correlations = np.abs(sample.compute_correlations(self._packed[sample.rows] == 1, MIN_PACKER_SUPPORT))
        columns = sample.matrix.layout.sources[correlations >= MIN_PACKER_CORRELATION].tolist()
        return {column for column in columns if self._is_rewritten(self._classifier.get_feature(column))}

    def _is_rewritten(self, feature: Feature) -> bool:
        if feature.family in REWRITTEN_FAMILIES or feature.token in REWRITTEN_FIELDS:
            return True
        observation = self._observations.get(feature.name)
        if feature.family not in CONTENT_FAMILIES or observation is None or observation.withheld:
            return False
        return sum(observation.regions.get(region, 0) for region in COMPRESSED_REGIONS) > 0.5

    @cached_property
    def _signing_effect(self) -> AttributeEffect:
        return self._measure_effect(np.where(self._packed == 0, self._signed, -1))

    def _measure_effect(self, attribute: Array) -> AttributeEffect:
        """Compare rows whose (rows,) `attribute` is 0 and 1 within each label, with Mantel-Haenszel weights."""
        sample, column_count = self._classifier.sample, len(self._dataset.table.columns)
        labels, attribute = self._dataset.labels[sample.rows], attribute[sample.rows]
        masks = np.array([[(labels == label) & (attribute == value) for value in (0, 1)] for label in (-1, 0, 1)])
        masks = masks[masks.sum(axis=2).min(axis=1) >= MIN_CATEGORY_ROWS]
        presence, is_significant = np.zeros((2, column_count)), np.zeros(column_count, bool)
        if len(masks):
            layout, sizes = sample.matrix.layout, masks.sum(axis=2)  # (strata, 2)
            numeric_columns = layout.sources[layout.n_flags :].tolist()
            is_signed = np.array(
                [is_import_bucket(self._classifier.get_feature(index)) for index in numeric_columns], bool
            )
            counts = sample.count_present_rows(masks.reshape(-1, len(sample.rows)), is_signed).reshape(-1, *sizes.shape)
            weights = sizes.prod(axis=1) / sizes.sum(axis=1)
            weights /= weights.sum()
            smoothed = (counts + 1) / (sizes + 2)
            standard_errors = np.sqrt((smoothed * (1 - smoothed) / sizes).sum(axis=2) @ weights**2)
            pooled = np.einsum("csa,s->ac", counts / sizes, weights)
            is_whole_column = layout.levels == NO_LEVEL
            columns = layout.sources[is_whole_column]
            presence[:, columns] = pooled[:, is_whole_column]
            is_significant[columns] = (np.abs(pooled[1] - pooled[0]) >= MIN_STANDARD_ERRORS * standard_errors)[
                is_whole_column
            ]
        return AttributeEffect(presence[0], presence[1], is_significant, bool(len(masks)))

    def _get_attribute_values(self, name: str) -> Array:
        attribute = self._dataset.attributes.get(name)
        return attribute.values if attribute else np.full(len(self._dataset), -1, np.int8)


_UNIT_VECTORS = np.eye(len(CONCEPTS))
_BEHAVIOUR_MASK = np.array([concept.verdict is Verdict.BEHAVIOUR for concept in CONCEPTS])
_TOOLCHAIN_MASK = np.array([concept is Concept.TOOLCHAIN for concept in CONCEPTS])
_REWRITTEN_MASK = np.isin(CONCEPTS, (Concept.METADATA, Concept.LAYOUT, Concept.TOOLCHAIN, Concept.TEXT))
_UNKNOWN_MASK = np.array([concept is Concept.UNKNOWN for concept in CONCEPTS])


def choose_unpacked_concept(feature: Feature) -> Concept:
    """Return the concept, in files that are not packed, of a feature whose name suggests only packing."""
    if _is_entropy(feature) or feature.family is Family.HISTOGRAM:
        return Concept.LAYOUT
    is_structure = feature.family in STRUCTURE_FAMILIES and not is_import_bucket(feature)
    return Concept.METADATA if is_structure else Concept.UNKNOWN


def _is_entropy(feature: Feature) -> bool:
    return "entropy" in f"{feature.token} {feature.name}".lower()


@lru_cache(1 << 12)
def _to_vector(shares: tuple[tuple[Concept, float], ...]) -> Array:
    vector = np.zeros(len(CONCEPTS))
    for concept, share in shares:
        vector[CONCEPTS.index(concept)] = share
    return vector


def _move_shares(shares: Array, source_mask: Array, target: Concept, fractions: Array) -> None:
    """Move (entries,) `fractions` of the concepts in `source_mask` to `target`, in the (entries, concepts) `shares`."""
    entries = np.flatnonzero(fractions)
    moved = shares[entries] * source_mask * fractions[entries, None]
    shares[entries] -= moved
    shares[entries, CONCEPTS.index(target)] += moved.sum(axis=1)
