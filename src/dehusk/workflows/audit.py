"""`dehusk.audit`: find what one classifier decides on."""

import os
from contextlib import nullcontext
from typing import Any

from dehusk.core.errors import InputError
from dehusk.data.loading import is_sample_listing, open_dataset, pop_role_options
from dehusk.data.slice_columns import read_slice_columns
from dehusk.evaluation.audit import evaluate_audit
from dehusk.evaluation.model_export import export_run_models
from dehusk.evaluation.settings import AuditSettings
from dehusk.evaluation.trained_runs import execute_trained_runs
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.overrides import Overrides
from dehusk.features.registry import get_feature_set
from dehusk.models.registry import TRAINERS
from dehusk.models.saving import check_serializable
from dehusk.report.redaction import redact_model_files, redact_result
from dehusk.rules.book import load_rules
from dehusk.runtime.cluster import open_file_mapper
from dehusk.runtime.isolation import stop_idle_workers
from dehusk.schema.slices import MONTH
from dehusk.workflows.precompile import precompile_kernels
from dehusk.workflows.result import Result, open_result_writer
from dehusk.workflows.workers import start_file_workers


def audit(data: Any, model: Any = None, *, out: str | os.PathLike[str] | None = None, **options: Any) -> Result:
    """Audit a classifier on `data`: a table, a Dataset, or a directory or manifest of files.

    `model` is the name of one to train (by default "xgboost"), a fitted estimator, a function, "module:function" or
    a model file. The other keywords are those of `load` and the command's options; `out` also writes the report.
    """
    roles = pop_role_options(options)
    settings = AuditSettings.from_options(options)
    if settings.threshold is not None and settings.fpr is not None:
        raise InputError("Give --threshold or --fpr, not both.")
    rules, overrides = load_rules(settings.rules), Overrides.read_file(settings.verdicts)
    has_files = is_sample_listing(data)
    if settings.scheduler is not None and not has_files:
        raise InputError("--scheduler distributes the extraction of features from files, but the data are a table.")
    is_trained = (model is None and not settings.scores) or (isinstance(model, str) and model.lower() in TRAINERS)
    reads_columns = not is_trained and model is not None and settings.model_input != "bytes"
    if not reads_columns and (settings.missing is not None or settings.model_transform is not None):
        raise InputError("--missing and --model-transform apply only to a supplied --model that reads columns.")
    if settings.save_models:
        if not is_trained or out is None:
            raise InputError("--save-models needs --out and a model that dehusk trains, not a supplied one.")
        check_serializable((model or "xgboost").lower())
    if not has_files and not settings.files:
        stop_idle_workers()  # which the command starts on a guess
    with (
        open_result_writer(out) as writer,
        open_file_mapper(settings.scheduler) as mapper,
        start_file_workers(settings.workers if has_files else 0) if has_files or settings.files else nullcontext(),
    ):
        if is_trained:
            if settings.scores:
                raise InputError("--scores holds a trained detector's scores; it cannot go with a model to be trained.")
            precompile_kernels(get_feature_set(settings.features).name if has_files else None, workers=settings.workers)
            loaded = open_dataset(data, roles, settings, files=settings.files, mapper=mapper)
            if settings.by:
                slice_columns = read_slice_columns(loaded, settings.by)  # a wrong name is reported before training
                if "split" not in settings.model_fields_set and any(column.name == MONTH for column in slice_columns):
                    settings = settings.replace_fields(split="time")
            context = execute_trained_runs(loaded.dataset, (model or "xgboost").lower(), settings)
        else:
            from dehusk.workflows.supplied_runs import execute_supplied_runs

            loaded, context = execute_supplied_runs(data, model, roles, settings, mapper)
        classifier = ColumnClassifier(loaded.dataset, context.columns, rules, overrides)
        result = Result(**dict(evaluate_audit(loaded, context, classifier, settings).document))
        files = export_run_models(context, redact=settings.redact) if settings.save_models else {}
        if settings.redact:
            result, files = redact_model_files(redact_result(result), files, loaded.dataset)
        writer.write(result, files)
    return result
