"""Structure ablation: score held-out files again without one fixed structure.

There is one edit for each structure and no search. Edited bytes are never written, cached or reported.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dehusk.attribution.intervention import InterventionInput, ScoredPairs, UntestableError
from dehusk.attribution.structure_edits import (
    MAX_FILE_BYTES,
    STRUCTURE_EDITORS,
    EditableFile,
    EditedFiles,
    EditFinder,
    extract_versions,
)
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.core.seeds import derive_seed
from dehusk.core.table import replace_numbers
from dehusk.evidence.located.table_values import TableValues, get_id_aliases
from dehusk.features.protocols import EncodedRow, ExtractionOptions, Extractor
from dehusk.features.registry import get_feature_set
from dehusk.features.report_columns import parse_report_column
from dehusk.models.detector import Detector
from dehusk.runtime.isolation import Failure, map_isolated, stop_idle_workers
from dehusk.runtime.progress import track_progress
from dehusk.schema.summary import STRUCTURE_ABLATION, STRUCTURE_CONCEPTS

FILES_PER_STRUCTURE = 50
MIN_FILES = 5
MAX_INSPECTED_FILES = 1000  # held-out files that are searched for a rare structure
SCORE_TOLERANCE = 1e-4
MIN_REPRODUCED_FRACTION = 0.9


class _ScoredFile(NamedTuple):
    file: EditableFile
    scores: Array  # (detectors, versions); version 0 is the original


class StructureAblationIntervention:
    """Removes the signature, other overlay, Rich header, version resource or timestamps."""

    name = STRUCTURE_ABLATION

    def score_pairs(self, inputs: InterventionInput) -> dict[str, ScoredPairs]:
        if inputs.samples is None or not inputs.detectors:
            return {}
        files, prevalences, extractor, extracted = (
            inputs.edited_files.result() if inputs.edited_files else edit_files(inputs)
        )
        if extractor:
            scored_files = _score_extracted_versions(extracted, extractor, inputs)
        else:
            score_bytes = inputs.detectors[0].score_bytes
            assert score_bytes
            scored_files = [
                _ScoredFile(file, score_bytes(file.build_versions())[None])
                for file in track_progress(files, "Removing structures", len(files))
            ]
        scored_files = _select_reproduced_files(scored_files, len(files), inputs.dataset, inputs.detectors)
        files_by_structure = {
            structure: [scored for scored in scored_files if structure in scored.file.edits]
            for structure in STRUCTURE_EDITORS
        }
        return {
            structure: _build_pairs(structure, members, prevalences[structure], inputs)
            for structure, members in files_by_structure.items()
            if len(members) >= MIN_FILES
        }


def edit_files(inputs: InterventionInput) -> EditedFiles:
    """Do the workers' part of the intervention, which never calls a model. `inputs` has samples and detectors."""
    if inputs.detectors[0].score_bytes:
        return EditedFiles(*_select_files(inputs, inputs.samples or ()), None, [])
    if not inputs.detectors[0].can_rescore:
        raise UntestableError("The model cannot be called, so it cannot score a file without a structure.")
    extractor = _create_extractor(inputs)
    files, prevalences = _select_files(inputs, inputs.samples or ())
    results = map_isolated(partial(extract_versions, extractor), files, workers=inputs.workers)
    extracted = [
        (file, versions)
        for file, versions in track_progress(results, "Removing structures", len(files))
        if not isinstance(versions, Failure)
    ]
    stop_idle_workers()  # this is an audit's last pass over the files
    return EditedFiles(files, prevalences, extractor, extracted)


def _create_extractor(inputs: InterventionInput) -> Extractor:
    """Return an extractor of every static column that the models may read; a missing one would keep the structure."""
    dataset, detectors = inputs.dataset, inputs.detectors
    columns = dataset.table.columns
    model_columns = np.intersect1d(np.concatenate([detector.columns for detector in detectors]), dataset.inputs)
    names = [columns[index].name for index in model_columns.tolist()]
    if all(detector.importances for detector in detectors):
        names = [name for name in names if any(name in detector.importances for detector in detectors)]
    names = [name for name in names if parse_report_column(name) is None]
    if not names:
        raise UntestableError("The model reads no column that is computed from a file's bytes.")
    try:
        feature_set = get_feature_set(dataset.feature_set)
    except InputError:
        raise UntestableError(f"The dataset's feature set, {dataset.feature_set!r}, is not registered.") from None
    extractor = feature_set.create_extractor(ExtractionOptions(names, inputs.entry_name))
    if missing_names := sorted(set(names) - set(extractor.names)):
        raise UntestableError(
            f"{len(missing_names):,} of the model's columns, such as {missing_names[0][:60]!r}, cannot be computed "
            "from a file: only packware's and EMBER's can."
        )
    return extractor


def _select_files(inputs: InterventionInput, samples: Sequence[Sample]) -> tuple[list[EditableFile], dict[str, float]]:
    """Return, for each structure, the first FILES_PER_STRUCTURE held-out files that have it, in a seeded order.

    Also returns the fraction of the inspected files that have each structure.
    """
    dataset = inputs.dataset
    row_by_id = {alias: row for row in inputs.rows.tolist() for alias in get_id_aliases(dataset.ids[row])}
    finder = EditFinder(row_by_id, TableValues.from_dataset(dataset, ()).algorithms)
    max_inspected = min(MAX_INSPECTED_FILES, len(set(row_by_id.values())))
    shuffled = sorted(samples, key=lambda sample: derive_seed(inputs.seed, "parts", ascii(sample.name)))
    files, inspected_rows, file_counts, occurrences = [], set(), Counter[str](), Counter[str]()
    for _, file in map_isolated(finder, shuffled, workers=inputs.workers):
        if not isinstance(file, EditableFile) or file.row in inspected_rows:
            continue
        inspected_rows.add(file.row)
        occurrences.update(file.edits.keys())
        if edits := {name: splices for name, splices in file.edits.items() if file_counts[name] < FILES_PER_STRUCTURE}:
            files.append(file._replace(edits=edits))
            file_counts.update(edits.keys())
        if len(inspected_rows) == max_inspected or file_counts.total() == FILES_PER_STRUCTURE * len(STRUCTURE_EDITORS):
            break
    if max(file_counts.values(), default=0) < MIN_FILES:
        raise UntestableError(
            f"{len(inspected_rows):,} held-out rows have a file of at most {MAX_FILE_BYTES >> 20} MiB, and no "
            f"structure is in {MIN_FILES} of those."
        )
    return files, {name: count / len(inspected_rows) for name, count in occurrences.items()}


def _score_extracted_versions(
    extracted: Sequence[tuple[EditableFile, list[EncodedRow]]], extractor: Extractor, inputs: InterventionInput
) -> list[_ScoredFile]:
    if not extracted:
        return []
    version_counts = [len(versions) for _, versions in extracted]
    table = inputs.dataset.table.take_rows(np.repeat([file.row for file, _ in extracted], version_counts))
    column_index = table.column_index
    for names, values in extractor.decode_columns([row for _, versions in extracted for row in versions]):
        # Text columns hold the names of sections, which no edit changes.
        numeric_positions = [
            position
            for position, name in enumerate(names)
            if name in column_index and table.columns[column_index[name]].categories is None
        ]
        if numeric_positions and values.dtype != np.dtype(object):
            columns = [column_index[names[position]] for position in numeric_positions]
            table = replace_numbers(table, columns, values.T[numeric_positions], keep_flags=not inputs.is_supplied)
    scores = np.array([detector.score(table, np.arange(table.n_rows)) for detector in inputs.detectors])
    scores_by_file = np.split(scores, np.cumsum(version_counts)[:-1], axis=1)
    return [_ScoredFile(file, file_scores) for (file, _), file_scores in zip(extracted, scores_by_file, strict=True)]


def _select_reproduced_files(
    scored_files: list[_ScoredFile], attempted_count: int, dataset: Dataset, detectors: Sequence[Detector]
) -> list[_ScoredFile]:
    """Return the files whose unedited version gives their row's score."""
    rows = np.array([scored.file.row for scored in scored_files], np.int64)
    row_scores = np.array([detector.score(dataset.table, rows) for detector in detectors]).T
    reproduced = [
        scored
        for scored, expected in zip(scored_files, row_scores, strict=True)
        if np.allclose(scored.scores[:, 0], expected, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE)
    ]
    if len(reproduced) < MIN_REPRODUCED_FRACTION * attempted_count:
        raise UntestableError(
            f"Only {len(reproduced):,} of {attempted_count:,} unedited files give their row's score, so the table was "
            "extracted from other files or by another extractor."
        )
    return reproduced


def _build_pairs(
    structure: str, scored_files: Sequence[_ScoredFile], prevalence: float, inputs: InterventionInput
) -> ScoredPairs:
    modified_scores = [scored.scores[:, 1 + list(scored.file.edits).index(structure)] for scored in scored_files]
    return ScoredPairs(
        concept=STRUCTURE_CONCEPTS[structure],
        original_scores=np.array([scored.scores[:, 0] for scored in scored_files]).T,
        modified_scores=np.array(modified_scores).T,
        thresholds=np.array([detector.threshold for detector in inputs.detectors]),
        group_ids=inputs.dataset.groups[[scored.file.row for scored in scored_files]],
        prevalence=prevalence,
    )
