"""`dehusk.study`: the paper's experiments, on any data."""

import os
from collections.abc import Sequence
from typing import Any

from dehusk.core.errors import MissingExtraError
from dehusk.data.loading import pop_role_options
from dehusk.evaluation.dataset_statistics import build_provenance
from dehusk.evidence.overrides import Overrides
from dehusk.experiments.engine import StudyDataset, StudyRequest, run_study
from dehusk.experiments.settings import StudySettings
from dehusk.models.registry import get_trainer
from dehusk.report.redaction import redact_result
from dehusk.rules.book import load_rules
from dehusk.runtime.cluster import connect_cluster
from dehusk.runtime.isolation import map_isolated
from dehusk.runtime.source import compute_source_digest
from dehusk.schema.result import Provenance
from dehusk.workflows.result import STUDY_FILE, Result, open_result_writer
from dehusk.workflows.study_config import StudyConfig, dump_study_settings
from dehusk.workflows.study_datasets import open_study_datasets


def study(
    data: Any = None,
    model: str | Sequence[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Result:
    """Train and explain models on a sweep of compositions, and answer the paper's three research questions.

    `data` is any input that `audit` accepts, or a list of them. `model` names one or more models to train. The other
    keywords are those of `load` and the command's options, and override the TOML file `config`. `out` is a directory
    for the report and a checkpoint of each run, so repeating the call resumes the study. `scheduler` is the address
    of a Dask scheduler.
    """
    study_config = StudyConfig.read_file(config)
    arguments = {name: value for name, value in (options | {"model": model}).items() if value is not None}
    options = study_config.options | arguments
    roles = pop_role_options(options)
    settings = StudySettings.from_options(options)
    _check_models(settings)
    rules, overrides = load_rules(settings.rules), Overrides.read_file(settings.verdicts)
    study_config.check_digests(settings)
    with open_result_writer(out) as writer, connect_cluster(scheduler) as cluster:
        if writer.directory:
            writer.check_file_names([STUDY_FILE])
        mapper = cluster.map_files if cluster else map_isolated
        datasets = open_study_datasets(data, roles, study_config, settings, mapper)
        provenance = _build_study_provenance(settings, datasets)
        request = StudyRequest(settings, rules, overrides, provenance, study_config.versions)
        result = Result(**dict(run_study(datasets, request, writer.directory, cluster)))
        result = redact_result(result) if settings.redact else result
        writer.write(result)
    return result


def _check_models(settings: StudySettings) -> None:
    """Raise MissingExtraError, before any data is read, if a model's library is not installed."""
    try:
        for model in settings.model:
            get_trainer(model)
    except MissingExtraError as error:
        if "model" in settings.model_fields_set:
            raise
        raise MissingExtraError("Without --model, a study trains XGBoost and TabNet, which", error.args[1]) from None


def _build_study_provenance(settings: StudySettings, datasets: Sequence[StudyDataset]) -> Provenance:
    """Include a digest of the source code among the versions, so that a code change invalidates the checkpoints."""
    provenance = build_provenance(settings.seed, dump_study_settings(settings, [source.entry for source in datasets]))
    return provenance.replace_fields(versions=provenance.versions | {"dehusk source": compute_source_digest()[:16]})
