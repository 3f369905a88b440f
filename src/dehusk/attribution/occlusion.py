"""Occlusion: what a model that reads whole files decides on. Overwritten bytes stay in memory, and nothing is searched.

Each structure of the region map is overwritten alone, with zeros and with random bytes. That shows which structures
matter, but a parser fails on any file without headers, and two sufficient structures hide each other.

Decision shares therefore come from a path. A file's concepts are overwritten cumulatively, in random order, until only
the fields that a parser follows remain. The path from an unflagged file down to its remainder, across to a flagged
file's remainder and up to that file changes the prediction exactly once, net. Each step's change is credited to its
concept, and the step across to `layout`: two remainders differ only in sizes, offsets and byte statistics.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from dehusk.attribution.decision_shares import (
    MIN_GROUPS_PER_PREDICTION,
    DecisionCredits,
    draw_concept_orders,
    draw_row_pairs,
    estimate_decision_shares,
)
from dehusk.attribution.intervention import InterventionInput
from dehusk.attribution.occlusion_plan import (
    KEPT,
    PARSED_REGIONS,
    ByteLabels,
    Method,
    OcclusionPlan,
    label_bytes,
    plan_file_occlusion,
)
from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CONCEPTS, Concept
from dehusk.evidence.located.libraries import learn_library_fingerprints
from dehusk.models.detector import Detector
from dehusk.pe.files import read_file
from dehusk.pe.regions.spans import RegionLabel
from dehusk.rules.book import RuleBook
from dehusk.rules.locations import classify_hit
from dehusk.runtime.isolation import Failure, map_isolated
from dehusk.runtime.progress import track_progress
from dehusk.schema.summary import DecisionShares, StructureOcclusion
from dehusk.stats.intervals import estimate_rate

FILLS = ZEROS, RANDOM = 0, 1
FILES_PER_PREDICTION = 50
DECISION_PAIRS = 1000  # of files that are already scored, so a pair costs no call
MAX_FILE_BYTES = 16 << 20
MAX_BATCH_BYTES, MAX_BATCH_FILES = 64 << 20, 32
MIN_USABLE_FRACTION = 0.9  # of the files, for the rest not to bias the shares
MIN_CONCEPT_FRACTION = 0.9  # of a structure's bytes, for the structure to be labelled with that concept
_LETTERS = np.frombuffer(string.ascii_lowercase.encode(), np.uint8)

type ByteScorer = Callable[[list[bytes]], Array]


class FileOcclusion(NamedTuple):
    """One file's scores. NaN means that the model raised an error."""

    original_score: float
    structure_scores: dict[RegionLabel, Array]  # (FILLS,) with that structure alone overwritten
    structure_concepts: dict[RegionLabel, Counter[Concept]]  # byte counts
    path_concepts: Array  # (FILLS, steps) indices into CONCEPTS, in the order overwritten
    path_scores: Array  # (FILLS, steps) after each step

    def compute_credits(self, threshold: float) -> tuple[Array, Array]:
        """Return the (FILLS, CONCEPTS) fall in the prediction at each concept's step, and the (FILLS,) final one."""
        scores = np.column_stack([np.full(len(FILLS), self.original_score), self.path_scores])
        predictions = (scores >= threshold).astype(np.int8)
        credits = np.zeros((len(FILLS), len(CONCEPTS)), np.int8)
        np.put_along_axis(credits, self.path_concepts, -np.diff(predictions), axis=1)
        return credits, predictions[:, -1]


class OcclusionResults(NamedTuple):
    structures: dict[str, StructureOcclusion]  # by descending share of changed predictions
    decisions: DecisionShares | None
    no_decisions_reason: str | None


def measure_occlusion(inputs: InterventionInput, rules: RuleBook) -> OcclusionResults | None:
    """Occlude up to FILES_PER_PREDICTION files of each prediction. Returns None unless the model reads bytes."""
    if not inputs.detectors or (score_bytes := inputs.detectors[0].score_bytes) is None:
        return None
    detector, rng = inputs.detectors[0], create_rng(inputs.seed, "occlusion")
    is_flagged = dict(zip(inputs.rows.tolist(), (inputs.scores[0] >= detector.threshold).tolist(), strict=True))
    rows = _select_rows(is_flagged, detector, rng)
    plan_file = partial(plan_file_occlusion, learn_library_fingerprints(inputs.samples or (), None, inputs.workers))
    plans = map_isolated(plan_file, [detector.paths[row] for row in rows], workers=inputs.workers)
    classify_context = lru_cache(1 << 16)(lambda context: classify_hit(context, rules).concept_shares)
    files = {}
    for row, (path, plan) in zip(rows, track_progress(plans, "Occluding structures", len(rows)), strict=True):
        if not isinstance(plan, Failure) and len(data := read_file(path)) == plan.structures[-1].stop:
            files[row] = occlude_file(data, plan, label_bytes(plan, classify_context), score_bytes, rng)
    if not files:
        return OcclusionResults({}, None, f"No file of at most {MAX_FILE_BYTES >> 20} MiB could be occluded.")
    structures = _summarise_structures(files, detector.threshold, inputs.dataset.groups)

    complete = {row: file for row, file in files.items() if not np.isnan(file.path_scores).any()}
    usable = {
        row: file for row, file in complete.items() if (file.original_score >= detector.threshold) == is_flagged[row]
    }
    decisions = reason = None
    if len(complete) < MIN_USABLE_FRACTION * len(files):
        reason = f"The model raised an error on {len(files) - len(complete):,} of {len(files):,} occluded files."
    elif len(usable) < MIN_USABLE_FRACTION * len(complete):
        reason = "The model's predictions for unmodified files differ between calls. Make it deterministic."
    elif (decisions := _estimate_shares(usable, detector.threshold, inputs, rng)) is None:
        reason = f"Occlusion needs flagged files and unflagged files from {MIN_GROUPS_PER_PREDICTION} groups each."
    return OcclusionResults(structures, decisions, reason)


def occlude_file(
    data: bytes, plan: OcclusionPlan, labels: ByteLabels, score_bytes: ByteScorer, rng: np.random.Generator
) -> FileOcclusion:
    """Score `data` with each structure of `plan` overwritten, and along one path through `labels` for each fill."""
    original = np.frombuffer(data, np.uint8)
    fills = np.zeros(len(data), np.uint8), rng.integers(0, 256, len(data), np.uint8)
    slices_by_structure: defaultdict[RegionLabel, list[slice]] = defaultdict(list)
    for start, stop, region, detail in plan.structures:
        slices_by_structure[RegionLabel(region, detail)].append(slice(start, stop))
    concept_indices = np.flatnonzero(np.bincount(labels.concepts, minlength=KEPT + 1)[:KEPT])
    orders = draw_concept_orders(concept_indices, len(FILLS), rng)

    def iter_versions() -> Iterator[bytes]:
        yield data
        for slices in slices_by_structure.values():
            for fill in fills:
                version = original.copy()
                for span in slices:
                    version[span] = fill[span]
                yield version.tobytes()
        for fill_index, order in enumerate(orders):
            version, remainder = original.copy(), _build_remainder(original, labels, fills[fill_index], fill_index, rng)
            for concept_index in order:
                np.copyto(version, remainder, where=labels.concepts == concept_index)
                yield version.tobytes()

    batch_size = min(MAX_BATCH_FILES, max(1, MAX_BATCH_BYTES // len(data)))
    batches = batched(iter_versions(), batch_size, strict=False)
    scores = np.concatenate([_score_versions(list(batch), score_bytes) for batch in batches])
    structure_scores, path_scores = np.split(scores[1:], [len(FILLS) * len(slices_by_structure)])
    return FileOcclusion(
        original_score=float(scores[0]),
        structure_scores=dict(zip(slices_by_structure, structure_scores.reshape(-1, len(FILLS)), strict=True)),
        structure_concepts={label: _count_concepts(labels, slices) for label, slices in slices_by_structure.items()},
        path_concepts=orders,
        path_scores=path_scores.reshape(orders.shape),
    )


def _select_rows(is_flagged: dict[int, bool], detector: Detector, rng: np.random.Generator) -> list[int]:
    rows, counts = [], Counter[bool]()
    for row in rng.permutation(list(is_flagged)).tolist():
        if counts[is_flagged[row]] < FILES_PER_PREDICTION and detector.paths[row].stat().st_size <= MAX_FILE_BYTES:
            counts[is_flagged[row]] += 1
            rows.append(row)
    return rows


def _build_remainder(
    original: Array, labels: ByteLabels, fill: Array, fill_index: int, rng: np.random.Generator
) -> Array:
    """Return `original` with every labelled byte overwritten by its method."""
    remainder = np.where(labels.concepts == KEPT, original, fill)
    is_text, is_shuffled = labels.methods == Method.FILL_TEXT, labels.methods == Method.SHUFFLE
    remainder[is_text] = _LETTERS[fill[is_text] % len(_LETTERS)] if fill_index == RANDOM else ord("0")
    remainder[labels.methods == Method.CLEAR] = 0
    remainder[is_shuffled] = rng.permutation(original[is_shuffled])
    return remainder


def _score_versions(versions: list[bytes], score_bytes: ByteScorer) -> Array:
    """Return the scores of `versions`, with NaN for each one on which the model raises an error."""
    try:
        return score_bytes(versions)
    except InputError:
        if len(versions) == 1:
            return np.array([np.nan])
    return np.concatenate([_score_versions([version], score_bytes) for version in versions])


def _count_concepts(labels: ByteLabels, slices: Sequence[slice]) -> Counter[Concept]:
    counts = np.bincount(np.concatenate([labels.concepts[span] for span in slices]), minlength=len(CONCEPTS))
    return +Counter(dict(zip(CONCEPTS, counts.tolist(), strict=False)))


def _summarise_structures(
    files: dict[int, FileOcclusion], threshold: float, groups: Array
) -> dict[str, StructureOcclusion]:
    summaries = {}
    for label in sorted({label for file in files.values() for label in file.structure_scores}):
        members = {row: file for row, file in files.items() if label in file.structure_scores}
        original = np.array([[file.original_score] for file in members.values()])
        occluded = np.array([file.structure_scores[label] for file in members.values()])
        is_scored, was_flagged = ~np.isnan(occluded + original), original >= threshold
        is_changed = is_scored & ((occluded >= threshold) != was_flagged)
        concept_counts = sum((file.structure_concepts[label] for file in members.values()), Counter[Concept]())
        concepts = [
            key for key, count in concept_counts.items() if count >= MIN_CONCEPT_FRACTION * concept_counts.total()
        ]
        summaries[label.label] = StructureOcclusion(
            files=len(members),
            changed=estimate_rate(is_changed.mean(axis=1), groups[list(members)]),
            flagged=int(was_flagged.sum()),
            to_benign=dict(zip(("zeros", "random"), (is_changed & was_flagged).sum(axis=0).tolist(), strict=True)),
            to_malicious=dict(zip(("zeros", "random"), (is_changed & ~was_flagged).sum(axis=0).tolist(), strict=True)),
            rejected=int((~is_scored).any(axis=1).sum()),
            concept=next(iter(concepts), None),
            is_parsed=label.region in PARSED_REGIONS,
        )
    return dict(sorted(summaries.items(), key=lambda item: -item[1].changed.low))


def _estimate_shares(
    files: dict[int, FileOcclusion], threshold: float, inputs: InterventionInput, rng: np.random.Generator
) -> DecisionShares | None:
    rows = np.array(sorted(files), np.int64)
    is_flagged = np.array([files[row].original_score >= threshold for row in rows.tolist()], bool)
    pairs = draw_row_pairs(inputs.dataset, rows, is_flagged, DECISION_PAIRS, rng)
    if pairs is None:
        return None
    falls, remainders = map(
        np.array, zip(*(files[row].compute_credits(threshold) for row in rows.tolist()), strict=True)
    )
    flagged, unflagged = np.searchsorted(rows, pairs.flagged), np.searchsorted(rows, pairs.unflagged)
    fills = np.arange(DECISION_PAIRS) % len(FILLS)
    credits = falls[flagged, fills] - falls[unflagged, fills]
    credits[:, CONCEPTS.index(Concept.LAYOUT)] += remainders[flagged, fills] - remainders[unflagged, fills]
    pair_credits = DecisionCredits(flagged_rows=pairs.flagged, unflagged_rows=pairs.unflagged, credits=credits)
    shares = estimate_decision_shares([pair_credits], inputs.dataset.groups)
    return shares and shares.replace_fields(method="occlusion")
