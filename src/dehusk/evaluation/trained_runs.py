"""The runs of an audit in which dehusk trains the model."""

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.data.cohorts import Mix, Population
from dehusk.data.dates import compute_date_ranks
from dehusk.data.selection import select_trainable_rows, select_usable_rows
from dehusk.evaluation.runs import AuditContext, ExecutedRun, RunContext, TrainingRequest, execute_run
from dehusk.evaluation.settings import AuditSettings, Settings
from dehusk.models.registry import get_trainer
from dehusk.models.trainers import map_fits
from dehusk.runtime.progress import track_progress


def create_population(
    dataset: Dataset, settings: Settings, *, strata: Array | None = None, reserve: bool = True
) -> Population:
    """Return the rows from which cohorts are drawn.

    `strata` is (rows,) and replaces the packing categories. With `reserve`, a common test set is set apart.
    """
    rows = select_trainable_rows(dataset, select_usable_rows(dataset, settings.exclude))
    dates = compute_date_ranks(dataset) if settings.split == "time" else None
    if dates is not None and (undated_count := int((dates[rows] < 0).sum())):
        raise InputError(
            f"A split by time needs a date for every labelled row, and {undated_count:,} have none. "
            "Exclude them, or use --split random."
        )
    return Population(dataset, rows, settings.seed, strata=strata, reserve_common_test=reserve, dates=dates)


def execute_trained_runs(dataset: Dataset, model: str, settings: AuditSettings) -> AuditContext:
    """Train the trainer named `model` on `settings.runs` cohorts. Only the first run has feature ablations."""
    get_trainer(model)  # a missing library is reported before the cohorts are drawn
    population = create_population(dataset, settings)
    mix = None if settings.mix is None else Mix.from_ratios(settings.mix)
    cohorts = population.build_cohorts(mix, settings.rows, settings.runs)
    context = RunContext(
        dataset,
        population.common_test,
        settings.create_procedure(),
        settings.seed,
        str(mix or "all"),
        select_usable_rows(dataset, settings.exclude),
    )

    def execute_numbered_run(number: int) -> ExecutedRun:
        request = TrainingRequest(
            model=model,
            params=settings.params,
            device=settings.device,
            threshold=settings.threshold,
            false_positive_rate=settings.fpr,
            ablation_count=settings.ablations if number == 1 else 0,
        )
        return execute_run(context, request, cohorts[number - 1], number)

    pending_runs = map_fits(model, settings.device, execute_numbered_run, range(1, len(cohorts) + 1))
    runs = list(track_progress(pending_runs, f"Training and explaining {model}", len(cohorts)))
    outputs, detectors = [run.output for run in runs], [run.detector for run in runs]
    return AuditContext(context, outputs, detectors, dataset.inputs, cohorts[0])
