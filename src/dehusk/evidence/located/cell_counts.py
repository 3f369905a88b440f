"""Accumulate the hits of all histogram cells together. A model of EMBER's columns has hundreds in each file."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.sample import Sample
from dehusk.evidence.located.hit_counts import (
    MAX_CANDIDATE_EXCERPTS,
    MAX_DISTINCT_NAMES,
    NO_SECTION,
    ExampleHit,
    HitCounts,
    sort_weights,
)
from dehusk.evidence.located.search import CellHits, Hit
from dehusk.rules.locations import HitContext


class CellCounts:
    """Sums the weights of the histogram cells among the features of `hit_counts`. A file's weight is the cell's value.

    Examples go directly to `hit_counts`, and the sums when `store_totals` is called.
    """

    def __init__(self, hit_counts: Sequence[HitCounts]) -> None:
        self._hit_counts, create_sums = hit_counts, partial(np.zeros, len(hit_counts))
        self._hit_totals = create_sums()
        # Each value is (features,).
        self._context_weights: defaultdict[HitContext, Array] = defaultdict(create_sums)
        self._section_weights: defaultdict[str, Array] = defaultdict(create_sums)
        self._example_counts: defaultdict[str, Array] = defaultdict(create_sums)  # by context description

    def add_hits(self, sample: Sample, category: str, hits: CellHits) -> None:
        feature_count, (feature_indices, _, context_indices, section_indices) = len(self._hit_counts), hits.fields
        self._hit_totals += np.bincount(feature_indices, minlength=feature_count)

        def sum_weights(key_indices: Array, key_count: int) -> Array:
            cells = key_indices * feature_count + feature_indices
            return np.bincount(cells, hits.weights, key_count * feature_count).reshape(key_count, -1)

        for context, weights in zip(hits.contexts, sum_weights(context_indices, len(hits.contexts)), strict=True):
            self._context_weights[context] += weights
            needs_example = (weights > 0) & (self._example_counts[context.description] < MAX_CANDIDATE_EXCERPTS)
            if needs_example.any():
                self._add_examples(sample, category, hits, context.description, np.flatnonzero(needs_example))
        for section, weights in zip(hits.sections, sum_weights(section_indices, len(hits.sections)), strict=True):
            self._section_weights[NO_SECTION if section is None else section] += weights
        if len(self._section_weights) > MAX_DISTINCT_NAMES:
            totals = {name: weights.sum() for name, weights in self._section_weights.items()}
            for name in list(sort_weights(totals))[MAX_DISTINCT_NAMES // 2 :]:
                del self._section_weights[name]

    def store_totals(self) -> None:
        """Add the sums of all files to `hit_counts`."""
        for index in np.flatnonzero(self._hit_totals).tolist():
            counts = self._hit_counts[index]
            counts.hit_count += int(self._hit_totals[index])
            for context, weights in self._context_weights.items():
                if weight := weights.item(index):
                    counts.histogram_weights[context] += weight
                    counts.region_weights[context.location.label] += weight
                    counts.role_weights[context.description] += weight
            for section, weights in self._section_weights.items():
                counts.section_weights[section] += weights.item(index)

    def _add_examples(self, sample: Sample, category: str, hits: CellHits, description: str, indices: Array) -> None:
        """Give each of the features `indices` its first hit with `description`, unless it has one from `sample`."""
        feature_indices, offsets, context_indices, _ = hits.fields
        is_described = np.array([context.description == description for context in hits.contexts])[context_indices]
        positions = np.flatnonzero(is_described)
        first_positions = positions[feature_indices[positions].searchsorted(indices)]
        for index, position in zip(indices.tolist(), first_positions.tolist(), strict=True):
            examples = self._hit_counts[index].examples.setdefault(description, [])
            if not examples or examples[-1].sample is not sample:
                hit = Hit(hits.contexts[context_indices[position]], offsets.item(position), 1)
                examples.append(ExampleHit(sample, category, hit))
                self._example_counts[description][index] += 1
