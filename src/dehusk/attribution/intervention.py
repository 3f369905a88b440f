"""The `FileIntervention` protocol: a fixed change to files, whose effect on a model's predictions is counted."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from dehusk.attribution.structure_edits import EditedFiles
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept
from dehusk.evidence.findings import Evidence
from dehusk.models.detector import Detector


class UntestableError(Exception):
    """The intervention applies to the data but cannot be measured. The message gives the reason."""


@dataclass(frozen=True)
class InterventionInput:
    """The models and held-out rows on which interventions are measured."""

    dataset: Dataset
    rows: Array  # (rows,) ascending; no model was trained on them
    scores: Array  # (runs, rows)
    thresholds: Array  # (runs,)
    detectors: Sequence[Detector] = ()  # one for each run, or one for all runs; empty if they must not be called
    samples: Sequence[Sample] | None = None  # the files behind the rows
    evidence: Evidence | None = None  # the concepts of the columns
    is_supplied: bool = False
    seed: int = 0
    workers: int | None = None
    entry_name: Literal["original", "patched"] = "original"
    edited_files: Future[EditedFiles] | None = None  # of the structure ablation, if it was started early


@dataclass(frozen=True)
class ScoredPairs:
    """The scores of files before and after one change."""

    concept: Concept  # that the change alters
    original_scores: Array  # (models, pairs)
    modified_scores: Array  # (models, pairs)
    thresholds: Array  # (models,)
    group_ids: Array  # (pairs,)
    # Where both files are rows of the table: the original and the modified rows. A wrapper alters many concepts, so the
    # model is then asked through which of them each prediction changed.
    table_rows: tuple[Array, Array] | None = None
    prevalence: float = 1.0  # the fraction of files to which the change applies


class FileIntervention(Protocol):
    """A family of fixed changes to files. It never searches for a change, and modified bytes stay in memory."""

    name: str  # the key in `summary.undefined` if it is untestable

    def score_pairs(self, inputs: InterventionInput) -> Mapping[str, ScoredPairs]:
        """Return the scored pairs by the name of each change, or an empty mapping if none applies to `inputs`.

        Raises:
            UntestableError: A change applies but cannot be measured.
        """
        ...
