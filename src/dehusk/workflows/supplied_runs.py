"""The runs of an audit of the user's own detector, which is scored on every row and never refitted."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dehusk.attribution.probing import drop_unread_leaks
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.seeds import create_rng, derive_seed
from dehusk.core.table import Table
from dehusk.data.cohorts import Cohort, Mix, Population, validate_run_count
from dehusk.data.loading import LoadedDataset, is_sample_listing, load, open_dataset
from dehusk.data.roles import resolve_column_name
from dehusk.data.selection import select_usable_rows
from dehusk.evaluation.runs import AuditContext, RunContext, apply_operating_point, execute_run
from dehusk.evaluation.settings import AuditSettings
from dehusk.models.detector import Detector
from dehusk.models.registry import TRAINERS
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.extraction_plan import plan_extraction
from dehusk.models.supplied.loading import open_model
from dehusk.models.supplied.model import InputForm, SuppliedModel
from dehusk.models.supplied.precomputed import build_bytes_detector, build_scores_detector
from dehusk.runtime.isolation import Mapper
from dehusk.runtime.progress import track_progress
from dehusk.stats.sampling import draw_fraction
from dehusk.workflows.precompile import precompile_kernels

SCORING_BATCH_ROWS = 50_000
SCORE_TOLERANCE = 1e-4  # scores are often saved rounded, or as float32
NO_ROWS = np.empty(0, np.int64)


def execute_supplied_runs(
    data: Any, model_source: Any, roles: dict[str, Any], settings: AuditSettings, mapper: Mapper
) -> tuple[LoadedDataset, AuditContext]:
    """Load `data` for the model in `model_source`, or for the scores in `settings.scores`, and execute the runs."""
    if settings.params or settings.split == "time":
        raise InputError("--param and --split are for training, and a supplied model is never trained again.")
    validate_run_count(settings.runs)
    model = None if model_source is None else load_supplied_model(model_source, settings)
    loaded, notes = load_model_data(data, model, roles, settings, mapper)
    dataset = loaded.dataset
    stored = None if settings.scores is None else build_scores_detector(dataset, _find_scores(dataset, settings.scores))
    if model is None:
        assert stored is not None
        detector = stored
    elif settings.model_input == "bytes":
        detector = build_bytes_detector(model, _list_row_paths(loaded), dataset)
    else:
        bound_model = BoundModel(model, dataset)
        detector = bound_model.build_detector()
        if model.form is InputForm.TABLE:
            detector = drop_unread_leaks(detector, dataset)
    detector, scores = _cache_scores(detector, dataset)

    rows, calibration_rows = select_usable_rows(dataset, settings.exclude), NO_ROWS
    excluded_rows = np.setdiff1d(np.arange(len(dataset)), rows)
    if settings.fpr is not None:
        benign = rows[dataset.labels[rows] == 0]
        rng = create_rng(settings.seed, "calibration")
        calibration_rows = benign[draw_fraction(dataset.categories[benign], dataset.groups[benign], 0.5, rng)]
        rows = rows[~np.isin(dataset.groups[rows], dataset.groups[calibration_rows])]
    detector = apply_operating_point(detector, dataset, calibration_rows, settings.threshold, settings.fpr)
    mismatch = _describe_mismatch(scores, detector.threshold, stored, dataset) if stored and model else None
    mix = None if settings.mix is None else Mix.from_ratios(settings.mix)
    cohorts = [
        Cohort(NO_ROWS, NO_ROWS, test_rows, derive_seed(settings.seed, "run", index))
        for index, test_rows in enumerate(_draw_test_rows(dataset, rows, mix, settings))
    ]
    run_context = RunContext(dataset, rows, settings.create_procedure(), settings.seed, str(mix or "all"))
    outputs = [
        execute_run(run_context, detector, cohort, number).output
        for number, cohort in enumerate(track_progress(cohorts, f"Explaining {detector.name}", len(cohorts)), 1)
    ]
    alerts = [*notes, *detector.settings.get("notes", ())]
    if detector.settings["scale"] == "unknown" and settings.threshold is None and settings.fpr is None:
        alerts.append(
            f"The scores run from {scores.min():.4g} to {scores.max():.4g}, so they are no probabilities, and the "
            f"assumed threshold of {detector.threshold:g} may mean nothing. Give --threshold or --fpr."
        )
    if len(excluded_rows):
        alerts.append(f"--exclude leaves {len(excluded_rows):,} of {len(dataset):,} rows out of every metric.")
    if len(calibration_rows):
        alerts.append(
            f"{len(calibration_rows):,} benign rows chose the threshold, and are left out of every other metric."
        )

    return loaded, AuditContext(
        run_context=run_context,
        outputs=outputs,
        detectors=[detector],
        columns=detector.columns,
        first_cohort=replace(cohorts[0], train=excluded_rows),  # --exclude lists the owner's training rows
        is_supplied=True,
        alerts=alerts,
        unsupported=mismatch,
    )


def load_supplied_model(model_source: Any, settings: AuditSettings) -> SuppliedModel:
    """Load `model_source`, an object, a path or "module:function", with the model options of `settings`."""
    if isinstance(model_source, str) and model_source.isalpha() and not Path(model_source).exists():
        raise InputError(f"There is no model or file called {model_source!r}. dehusk trains {', '.join(TRAINERS)}.")
    sparse = True if settings.model_input == "sparse" else None
    return open_model(
        model_source,
        allow_pickle=settings.allow_pickle,
        sparse=sparse,
        malicious=settings.model_malicious,
        missing=settings.missing,
        transform=settings.model_transform,
        has_threshold=settings.threshold is not None or settings.fpr is not None,
    )


def load_model_data(
    data: Any, model: SuppliedModel | None, roles: dict[str, Any], settings: AuditSettings, mapper: Mapper
) -> tuple[LoadedDataset, tuple[str, ...]]:
    """Open `data`, extracting from files the columns that `model` reads. Also returns notes for the user."""
    plan = None
    if model and is_sample_listing(data) and settings.model_input != "bytes":
        plan = plan_extraction(model, settings.features)
        settings = settings.model_copy(update={"features": plan.feature_set})
    precompile_kernels(plan.feature_set if plan else None, workers=settings.workers)
    vocabulary, unread_columns = (plan.vocabulary, list(plan.unused_columns)) if plan else (None, [])
    loaded = open_dataset(
        data, roles, settings, files=settings.files, vocabulary=vocabulary, scores=settings.scores, mapper=mapper
    )
    if settings.scores is not None:
        unread_columns.append(_find_scores(loaded.dataset, settings.scores))
    return replace(loaded, dataset=load(loaded.dataset, drop=unread_columns)), plan.notes if plan else ()


def _find_scores(dataset: Dataset, name: str) -> str:
    return resolve_column_name(list(dataset.table.column_index), name, "--scores")


def _list_row_paths(loaded: LoadedDataset) -> list[Path]:
    if not loaded.extracted or loaded.samples is None:
        raise InputError("--model-input bytes needs files: give a folder or a manifest as the data.")
    paths = {sample.name: sample.path for sample in loaded.samples}
    names, codes = loaded.dataset.table.factorize_column(loaded.dataset.table.column_index["path"])
    return [paths[names[code]] for code in codes]


def _cache_scores(detector: Detector, dataset: Dataset) -> tuple[Detector, Array]:
    batches = np.array_split(np.arange(len(dataset)), -(-len(dataset) // SCORING_BATCH_ROWS))
    scores = np.concatenate(
        [detector.score(dataset.table, rows) for rows in track_progress(batches, "Scoring", len(batches))]
    )

    def score_rows(table: Table, rows: Array) -> Array:
        return scores[rows] if table is dataset.table else detector.score(table, rows)

    return replace(detector, score=score_rows), scores


def _describe_mismatch(scores: Array, threshold: float, stored: Detector, dataset: Dataset) -> str | None:
    stored_scores = stored.score(dataset.table, np.arange(len(dataset)))
    if stored.settings["scale"] == "decision":
        scores = (scores >= threshold).astype(np.float64)
    # Scores that were saved with few decimals can agree no better than their last one.
    step = next(
        (
            10.0**-decimals
            for decimals in (2, 3)
            if np.allclose(stored_scores, stored_scores.round(decimals), rtol=0, atol=1e-9)
        ),
        0,
    )
    differing = ~np.isclose(scores, stored_scores, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE + step / 2)
    if not differing.any():
        return None
    return (
        f"The model does not reproduce the supplied scores: {differing.sum():,} of {len(scores):,} rows differ, by up "
        f"to {np.abs(scores - stored_scores).max():.3g}. Suspect the input: other columns, order, scaling or model "
        "version."
    )


def _draw_test_rows(dataset: Dataset, rows: Array, mix: Mix | None, settings: AuditSettings) -> list[Array]:
    if mix is None and settings.rows is None:
        return [rows] * settings.runs
    return Population(dataset, rows, settings.seed, reserve_common_test=False).draw_rows(
        mix, settings.rows, settings.runs
    )
