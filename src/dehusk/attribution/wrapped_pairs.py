"""The effect of a wrapper on predictions, where the data hold files both as originals and as wrapped copies."""

from typing import NamedTuple

import numpy as np

from dehusk.attribution.intervention import InterventionInput, ScoredPairs, UntestableError
from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset
from dehusk.core.taxonomy import Concept
from dehusk.schema.summary import PACKED_PAIRS, WRAPPED_PAIRS

MIN_PACKED_PAIRS = 5
MIN_PAIRED_GROUP_FRACTION = 0.8
ORIGINAL_NAMES = ("none", "original", "")
SIGNATURE_WRAPPERS = ("self-signed", "signed", "unsigned")


class CopyPairs(NamedTuple):
    """Table rows, each (pairs,)."""

    originals: Array
    copies: Array

    def select_pairs(self, pair_mask: Array) -> CopyPairs:
        return CopyPairs(self.originals[pair_mask], self.copies[pair_mask])


class PackedPairIntervention:
    """Compares each unpacked file with its packed copies, whatever the packer."""

    name = PACKED_PAIRS

    def score_pairs(self, inputs: InterventionInput) -> dict[str, ScoredPairs]:
        pairs = _select_held_out(find_packed_pairs(inputs.dataset), inputs)
        if len(pairs.copies) < MIN_PACKED_PAIRS:
            return {}
        return {"packing": _look_up_scores(pairs, Concept.PACKING, inputs)}


class WrappedPairIntervention:
    """Compares originals with their copies, separately for each wrapper or, without a wrapper column, each packer."""

    name = WRAPPED_PAIRS

    def score_pairs(self, inputs: InterventionInput) -> dict[str, ScoredPairs]:
        dataset = inputs.dataset
        if (names := read_text_column(dataset, "wrapper")) is not None:
            if np.isin(names, ORIGINAL_NAMES).all():
                return {}
            pairs = _find_wrapper_pairs(dataset, names)
        elif (names := read_text_column(dataset, "packer_name")) is not None:
            pairs = find_packed_pairs(dataset)
            if not len(pairs.copies):
                return {}
        else:
            return {}
        if dataset.roles.group is None:
            raise UntestableError("The data name wrappers but have no group column that links a copy to its original.")
        if not len(pairs.copies):
            raise UntestableError("No group holds a wrapped copy and exactly one original, whose wrapper is 'none'.")
        pairs = _select_held_out(pairs, inputs)
        if not len(pairs.copies):
            raise UntestableError("No pair of an original and its wrapped copy is among the held-out rows.")
        copy_names = np.where(names[pairs.copies] == "", "unnamed packer", names[pairs.copies])
        return {
            name: _look_up_scores(
                pairs.select_pairs(copy_names == name),
                Concept.CERTIFICATE if name in SIGNATURE_WRAPPERS else Concept.PACKING,
                inputs,
            )
            for name in np.unique(copy_names).tolist()
        }


def find_packed_pairs(dataset: Dataset) -> CopyPairs:
    """Return the pairs of an unpacked original and a packed copy.

    A group may also be a malware family. Without a wrapper column, groups count as pairs only if nearly every group of
    several rows has one label and one unpacked file, beside packed ones.
    """
    no_pairs = CopyPairs(np.empty(0, np.int64), np.empty(0, np.int64))
    if dataset.roles.group is None or "packed" not in dataset.attributes:
        return no_pairs
    groups, packed = dataset.groups, dataset.attributes["packed"].values
    if (names := read_text_column(dataset, "wrapper")) is not None:
        pairs = _find_wrapper_pairs(dataset, names)
        return pairs.select_pairs((packed[pairs.originals] == 0) & (packed[pairs.copies] == 1))

    def count_by_group(row_mask: Array) -> Array:
        return np.bincount(groups, row_mask, minlength=groups.max() + 1)

    has_one_label = (count_by_group(dataset.labels == 0) == 0) | (count_by_group(dataset.labels == 1) == 0)
    is_paired = (count_by_group(packed == 0) == 1) & (count_by_group(packed == 1) >= 1) & has_one_label
    if is_paired.sum() < MIN_PAIRED_GROUP_FRACTION * (count_by_group(packed != UNKNOWN) > 1).sum():
        return no_pairs
    return _link_copies(groups, (packed == 0) & is_paired[groups], packed == 1)


def find_copy_pairs(dataset: Dataset) -> CopyPairs:
    """Return the pairs of an original and a copy: by the wrapper column if there is one, and otherwise by packing."""
    names = read_text_column(dataset, "wrapper")
    return (
        find_packed_pairs(dataset)
        if names is None or dataset.roles.group is None
        else _find_wrapper_pairs(dataset, names)
    )


def _find_wrapper_pairs(dataset: Dataset, names: Array) -> CopyPairs:
    # dataset.groups also joins duplicates, which would give some groups two originals.
    group_column = dataset.table.column_index.get(dataset.roles.group or "")
    groups = dataset.groups if group_column is None else dataset.table.factorize_column(group_column)[1]
    is_original = np.isin(names, ORIGINAL_NAMES)
    return _link_copies(groups + 1, is_original & (groups >= 0), ~is_original)


def _link_copies(groups: Array, is_original: Array, is_copy: Array) -> CopyPairs:
    """Pair each copy with the original of its group, in the groups that have exactly one."""
    original_counts = np.bincount(groups, is_original)
    original_by_group = np.zeros(len(original_counts), np.int64)
    original_by_group[groups[is_original]] = np.flatnonzero(is_original)
    copies = np.flatnonzero(is_copy & (original_counts[groups] == 1))
    return CopyPairs(original_by_group[groups[copies]], copies)


def read_text_column(dataset: Dataset, column_name: str) -> Array | None:
    """Return (rows,) the lower-case values of a text column, "" where missing; None if there is no such column."""
    for index, column in enumerate(dataset.table.columns):
        if column.categories is not None and column.name.strip().lower() == column_name:
            values, codes = dataset.table.factorize_column(index)
            return np.array([*(value.strip().lower() for value in values), ""])[codes]
    return None


def _select_held_out(pairs: CopyPairs, inputs: InterventionInput) -> CopyPairs:
    return pairs.select_pairs(np.isin(pairs.originals, inputs.rows) & np.isin(pairs.copies, inputs.rows))


def _look_up_scores(pairs: CopyPairs, concept: Concept, inputs: InterventionInput) -> ScoredPairs:
    return ScoredPairs(
        concept=concept,
        original_scores=inputs.scores[:, np.searchsorted(inputs.rows, pairs.originals)],
        modified_scores=inputs.scores[:, np.searchsorted(inputs.rows, pairs.copies)],
        thresholds=inputs.thresholds,
        group_ids=inputs.dataset.groups[pairs.originals],
        table_rows=pairs,
    )
