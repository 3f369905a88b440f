"""The mitigation strategies. To add one, write a function that returns its plan and register it in STRATEGIES."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dehusk.core.taxonomy import Concept
from dehusk.data.dynamic_features import find_dynamic_columns
from dehusk.mitigation.context import MitigationContext, NotApplicableError
from dehusk.mitigation.cross_validation import MitigationPlan
from dehusk.mitigation.transforms import (
    create_column_sampling,
    create_group_assignment,
    create_logit_adjustment,
    create_permutation,
    create_reweighting,
    create_undersampling,
    penalise_families,
)
from dehusk.models.registry import get_trainer

DROP_LOOP, STATIC_ONLY = "drop-loop", "static-only"


def _plan_combined_correction(context: MitigationContext) -> MitigationPlan:
    # In theory either correction suffices. Trees memorise the few rows of a rare category, and need both.
    setting_name, strata = context.get_column_sampling_setting(), context.get_packing_strata()
    return MitigationPlan(
        "Training gives the four categories equal weight, and tells the trees in advance what packing says about the "
        "label, so that they need not learn it. Each split sees a random sample of the columns.",
        (create_reweighting(strata), create_logit_adjustment(strata), create_column_sampling(setting_name)),
        corrects_imbalance=True,
    )


def _plan_packing_offsets(context: MitigationContext) -> MitigationPlan:
    setting_name, strata = context.get_column_sampling_setting(), context.get_packing_strata()
    return MitigationPlan(
        "Training tells the trees in advance what packing says about the label, so that they need not learn it. Each "
        "split sees a random sample of the columns.",
        (create_logit_adjustment(strata), create_column_sampling(setting_name)),
        corrects_imbalance=True,
    )


def _plan_group_robust_training(context: MitigationContext) -> MitigationPlan:
    if not get_trainer(context.validator.model_name).supports_groups:
        raise NotApplicableError("It is for TabNet.")
    transform = create_group_assignment(context.get_packing_strata())
    return MitigationPlan("Training minimises the loss of the worst category.", (transform,), corrects_imbalance=True)


def _plan_packing_reweighting(context: MitigationContext) -> MitigationPlan:
    return MitigationPlan(
        "Rows are weighted so that the categories have equal weight.",
        (create_reweighting(context.get_packing_strata()),),
        corrects_imbalance=True,
    )


def _plan_packing_undersampling(context: MitigationContext) -> MitigationPlan:
    return MitigationPlan(
        "Every category is subsampled to the size of the smallest.",
        (create_undersampling(context.get_packing_strata()),),
        corrects_imbalance=True,
    )


def _plan_attribute_reweighting(attribute: str, concept: Concept, context: MitigationContext) -> MitigationPlan:
    strata, source = context.compute_strata(attribute, concept)
    description = f"Rows are weighted so that {source} is independent of the label."
    return MitigationPlan(description, (create_reweighting(strata),))


def _plan_packing_removal(context: MitigationContext) -> MitigationPlan:
    return context.plan_removal("The packing columns are dropped.", Concept.PACKING)


def _plan_artifact_removal(context: MitigationContext) -> MitigationPlan:
    return context.plan_removal("Every artifact column is dropped.", *context.artifact_concepts)


def _plan_reweighting_and_removal(context: MitigationContext) -> MitigationPlan:
    description = "The categories have equal weight, and the packing columns are dropped."
    plan = context.plan_removal(description, Concept.PACKING)
    return replace(plan, transforms=(create_reweighting(context.get_packing_strata()),), corrects_imbalance=True)


def _plan_iterative_elimination(context: MitigationContext) -> MitigationPlan:
    if len(context.elimination_rounds) < 2:
        raise NotApplicableError("The model relies on no artifact that could be dropped.")
    return context.elimination_rounds[-1].plan


def _plan_artifact_permutation(context: MitigationContext) -> MitigationPlan:
    # If every column is an artifact, permuting all of them is equivalent to adding label noise.
    has_other_concepts = len(context.artifact_concepts) < len(context.concept_columns)
    kind, concepts = ("artifact", context.artifact_concepts) if has_other_concepts else ("packing", (Concept.PACKING,))
    transform = create_permutation(context.select_columns(*concepts))
    return MitigationPlan(f"Half of the training rows take their {kind} columns from another row.", (transform,))


def _plan_family_penalty(context: MitigationContext) -> MitigationPlan:
    return MitigationPlan(
        "Each split samples the columns, and each feature family is penalised by its importance in the baseline.",
        (create_column_sampling(context.get_column_sampling_setting()), penalise_families),
    )


def _plan_dynamic_removal(context: MitigationContext) -> MitigationPlan:
    dataset = context.validator.dataset
    dynamic_columns = np.sort(find_dynamic_columns(dataset))
    if not 0 < len(dynamic_columns) < len(dataset.inputs):
        raise NotApplicableError("It needs both static columns and some from --cape or --capa.")
    description = "The baseline, without the columns from CAPE and capa."
    return MitigationPlan(description, dropped_columns=dynamic_columns, full_budget=True)


# In order of preference: a later strategy is selected only if it is significantly better than the earlier selection.
STRATEGIES: dict[str, Callable[[MitigationContext], MitigationPlan]] = {
    "combined": _plan_combined_correction,
    "offset-packing": _plan_packing_offsets,
    "group-robust": _plan_group_robust_training,
    "reweight-packing": _plan_packing_reweighting,
    "reweight-and-drop": _plan_reweighting_and_removal,
    "balance-packing": _plan_packing_undersampling,
    "reweight-signing": partial(_plan_attribute_reweighting, "signed", Concept.CERTIFICATE),
    "reweight-toolchain": partial(_plan_attribute_reweighting, "toolchain", Concept.TOOLCHAIN),
    "drop-packing": _plan_packing_removal,
    "drop-artifacts": _plan_artifact_removal,
    DROP_LOOP: _plan_iterative_elimination,
    "swap-artifacts": _plan_artifact_permutation,
    "spread": _plan_family_penalty,
    STATIC_ONLY: _plan_dynamic_removal,
}
