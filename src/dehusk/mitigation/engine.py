"""Run a mitigation on a loaded dataset: select a plan, audit its model, and compare all plans on the test rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.seeds import derive_seed
from dehusk.core.taxonomy import Concept
from dehusk.data.cohorts import Cohort, Mix
from dehusk.data.loading import LoadedDataset
from dehusk.evaluation.audit import AuditEvaluation, evaluate_audit
from dehusk.evaluation.dataset_statistics import build_provenance
from dehusk.evaluation.runs import AuditContext, RunContext, execute_run
from dehusk.evaluation.trained_runs import create_population
from dehusk.evidence.column_classifier import ColumnClassifier, group_columns_by_concept
from dehusk.evidence.overrides import Overrides
from dehusk.mitigation.context import MitigationContext
from dehusk.mitigation.cross_validation import NO_INDICES, CrossValidator, MitigatedModel, MitigationPlan
from dehusk.mitigation.results import evaluate_candidates, list_candidates, summarise_mitigations
from dehusk.mitigation.selection import select_mitigation
from dehusk.mitigation.settings import MitigationSettings
from dehusk.mitigation.shifts import evaluate_shifts
from dehusk.rules.book import RuleBook
from dehusk.schema.result import ResultDocument


@dataclass(frozen=True)
class MitigationRequest:
    """The validated options of one mitigation."""

    settings: MitigationSettings
    model_name: str
    strategy_names: Sequence[str]
    mix: Mix | None
    rules: RuleBook
    overrides: Overrides


@dataclass(frozen=True)
class MitigationOutput:
    document: ResultDocument
    model: MitigatedModel  # of the selected plan
    dropped_columns: dict[int, Concept]  # by index into the table
    test_rows: Array


def run_mitigation(
    loaded: LoadedDataset, request: MitigationRequest, file_descriptions: Mapping[str, str]
) -> MitigationOutput:
    """Return the result and the selected model. `file_descriptions` lists the files that the caller will export."""
    dataset, settings = loaded.dataset, request.settings
    population = create_population(dataset, settings)
    cohort, test_rows = population.build_cohorts(request.mix, settings.rows, 1)[0], population.common_test
    validator = CrossValidator(dataset, cohort.rows, request.model_name, settings, cohort.seed)
    _check_classes(validator, test_rows)
    training_concepts = ColumnClassifier(
        dataset, dataset.inputs, request.rules, request.overrides, row_indices=validator.final_rows
    ).concepts
    context = MitigationContext(validator, group_columns_by_concept(training_concepts, dataset.inputs))
    selection = select_mitigation(context, request.strategy_names)

    # The selection is final. No row outside the cohort has been read before this point.
    plan = selection.plans[selection.selected_name]
    model = validator.train_model(plan, validator.final_rows)
    audit = _audit_model(loaded, request, validator, plan, test_rows)

    shifts = evaluate_shifts(validator, selection.plans, np.union1d(population.pool, test_rows), test_rows)
    candidates = list_candidates(selection, test_rows, shifts)
    results = evaluate_candidates(candidates, selection.selected_name, audit, dataset, test_rows, validator.seed)
    document = audit.document.replace_fields(
        kind="mitigate",
        remedies=results,
        mitigation=summarise_mitigations(selection, results, test_rows, shifts, file_descriptions),
        provenance=build_provenance(settings.seed, settings.dump_for_provenance()),
    )
    dropped_columns = {column: training_concepts[column] for column in plan.dropped_columns.tolist()}
    return MitigationOutput(document, model, dropped_columns, test_rows)


def _check_classes(validator: CrossValidator, test_rows: Array) -> None:
    partitions = [test_rows, *map(validator.get_training_rows, range(len(validator.folds)))]
    if any(len(np.unique(validator.dataset.labels[rows])) < 2 for rows in partitions):
        raise InputError("Too few distinct rows or groups are left for both classes to be in training and in the test.")


def _audit_model(
    loaded: LoadedDataset, request: MitigationRequest, validator: CrossValidator, plan: MitigationPlan, test_rows: Array
) -> AuditEvaluation:
    """Audit the model of `plan` in one run. Selection has used the whole cohort, so it is tested on `test_rows`."""
    dataset, settings, training_rows = loaded.dataset, request.settings, validator.final_rows
    run_context = RunContext(dataset, test_rows, settings.create_procedure(), settings.seed, str(request.mix or "all"))
    # The seed of a supplied model's first run, so that an audit of the saved model permutes the same rows.
    seed = derive_seed(settings.seed, "run", 0)
    cohort = Cohort(training_rows, np.setdiff1d(validator.cohort, training_rows), NO_INDICES, seed)
    detector, output = execute_run(run_context, validator.train_model(plan, training_rows).detector, cohort, 1)
    columns = np.setdiff1d(dataset.inputs, plan.dropped_columns)
    context = AuditContext(run_context, [output], [detector], columns, cohort)
    classifier = ColumnClassifier(dataset, dataset.inputs, request.rules, request.overrides)
    return evaluate_audit(loaded, context, classifier, settings.to_audit_settings(), compare_static=False)
