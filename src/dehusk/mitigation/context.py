"""The information available to a mitigation strategy: the cohort's training rows and the concepts of the columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, compute_category_indices
from dehusk.core.taxonomy import CATEGORIES, Concept, Verdict
from dehusk.mitigation.cross_validation import BASELINE_PLAN, CrossValidator, MitigationPlan
from dehusk.mitigation.metrics import measure_decision_shares
from dehusk.mitigation.transforms import CLASS_PAIRS
from dehusk.models.registry import get_trainer
from dehusk.models.trainers import ConstantInputError

MAX_ELIMINATION_ROUNDS = 3
MIN_ELIMINATION_SHARE = 0.1  # a concept with a smaller decision share is not dropped
DROPPABLE_VERDICTS = (Verdict.ARTIFACT, Verdict.LEAK)


class NotApplicableError(Exception):
    """A mitigation or distribution shift does not apply to the data. The message is stored in the result."""


class EliminationRound(NamedTuple):
    plan: MitigationPlan
    shares: dict[Concept, float]  # of decisions on the first fold's validation rows, in descending order


def eliminate_artifacts(validator: CrossValidator, concept_columns: Mapping[Concept, Array]) -> list[EliminationRound]:
    """Repeatedly drop the artifact concept with the largest decision share and retrain.

    `concept_columns` maps each concept to its column indices. Return the rounds, of which the first is the baseline.
    """
    column_concepts = {column: concept for concept, columns in concept_columns.items() for column in columns.tolist()}

    def measure_round(plan: MitigationPlan) -> EliminationRound:
        detector = validator.train_model(plan, validator.get_training_rows(0)).detector
        decisions = measure_decision_shares(
            detector, validator.dataset, validator.folds[0], column_concepts, None, validator.seed
        )
        shares = {
            concept: share.value
            for concept, share in (decisions.concepts if decisions else {}).items()
            if concept in concept_columns and concept not in plan.dropped_concepts
        }
        return EliminationRound(plan, shares)

    rounds = [measure_round(BASELINE_PLAN)]
    for _ in range(min(MAX_ELIMINATION_ROUNDS, len(concept_columns) - 1)):
        plan, shares = rounds[-1]
        candidates = [
            concept
            for concept, value in shares.items()
            if concept.verdict in DROPPABLE_VERDICTS and value >= MIN_ELIMINATION_SHARE
        ]
        if not candidates:
            break
        concepts = (*plan.dropped_concepts, candidates[0])
        next_plan = MitigationPlan(
            f"The artifact that the model relied on most was dropped in turn: {', then '.join(concepts)}.",
            dropped_columns=np.union1d(plan.dropped_columns, concept_columns[candidates[0]]),
            dropped_concepts=concepts,
        )
        try:
            rounds.append(measure_round(next_plan))
        except ConstantInputError:
            break
    return rounds


@dataclass(frozen=True)
class MitigationContext:
    """The input of a strategy. Each method raises NotApplicableError if the data or the model cannot support it."""

    validator: CrossValidator
    concept_columns: Mapping[Concept, Array]  # indices into the table; classified on training rows only

    @cached_property
    def elimination_rounds(self) -> list[EliminationRound]:
        return eliminate_artifacts(self.validator, self.concept_columns)

    @property
    def artifact_concepts(self) -> tuple[Concept, ...]:
        """The table's artifact concepts, and `leak` if the user kept a leaking column."""
        return tuple(concept for concept in self.concept_columns if concept.verdict in DROPPABLE_VERDICTS)

    def select_columns(self, *concepts: Concept) -> Array:
        """Return the sorted column indices of `concepts`, which must be a non-empty proper subset of the inputs."""
        columns = [self.concept_columns[concept] for concept in concepts if concept in self.concept_columns]
        if not columns:
            raise NotApplicableError("The table has no such columns.")
        if len(columns) == len(self.concept_columns):
            raise NotApplicableError("No other column would be left to train on.")
        return np.sort(np.concatenate(columns))

    def plan_removal(self, description: str, *concepts: Concept) -> MitigationPlan:
        """Return a plan that drops the columns of `concepts`."""
        return MitigationPlan(description, dropped_columns=self.select_columns(*concepts), dropped_concepts=concepts)

    def get_column_sampling_setting(self) -> str:
        """Return the name of the trainer's parameter for the fraction of columns sampled at each split."""
        if (setting_name := get_trainer(self.validator.model_name).column_sampling_setting) is None:
            raise NotApplicableError("It is for XGBoost and LightGBM.")
        return setting_name

    def get_packing_strata(self) -> Array:
        """Return the (dataset rows,) category indices by class and packing."""
        return self._validate_strata(self.validator.dataset.categories, "packed")

    def compute_strata(self, attribute: str, concept: Concept) -> tuple[Array, str]:
        """Return the (dataset rows,) category indices by class and `attribute`, and a description of their source.

        If the dataset lacks `attribute`, the baseline's most important column of `concept` is split at its median.
        """
        dataset, rows = self.validator.dataset, self.validator.final_rows
        if attribute in dataset.attributes:
            strata = self._validate_strata(dataset.compute_strata(attribute), attribute)
            return strata, dataset.attributes[attribute].source
        columns = dataset.table.columns
        importances = self.validator.train_model(BASELINE_PLAN, rows).detector.importances
        used_columns = [
            index
            for index in self.concept_columns.get(concept, ())
            if columns[index].name in importances and not columns[index].categories
        ]
        if not used_columns:
            raise NotApplicableError(
                f"There is no column attribute_{attribute}, and the model uses no {concept} column."
            )
        column = max(used_columns, key=lambda index: importances[columns[index].name])
        values = dataset.table.read_numbers([column])[0]
        sorted_values = np.sort(values[rows][~np.isnan(values[rows])])
        median = sorted_values[len(sorted_values) // 2]
        is_high = values > median if median < sorted_values[-1] else values >= median
        strata = compute_category_indices(dataset.labels, np.where(np.isnan(values), UNKNOWN, is_high))
        return self._validate_strata(strata, attribute), f"the column {columns[column].name!r}"

    def _validate_strata(self, strata: Array, attribute: str) -> Array:
        counts = np.bincount(strata[self.validator.final_rows], minlength=len(CATEGORIES))[CLASS_PAIRS[:2]]
        if not counts.any():
            raise NotApplicableError(f"The data do not record which rows are {attribute}.")
        if np.count_nonzero(counts) < 3:
            raise NotApplicableError(f"Within each class, the cohort's rows do not differ in {attribute!r}.")
        return strata
