"""`dehusk.mitigate`: train mitigations, select one on validation rows, and compare them on a test set."""

import os
from pathlib import Path
from typing import Any

from dehusk.core.errors import InputError
from dehusk.data.cohorts import Mix
from dehusk.data.loading import open_dataset, pop_role_options
from dehusk.evidence.overrides import Overrides
from dehusk.mitigation.engine import MitigationRequest, run_mitigation
from dehusk.mitigation.export import describe_exported_files, export_model
from dehusk.mitigation.settings import MitigationSettings, RepairSettings
from dehusk.models.registry import TRAINERS, get_trainer
from dehusk.models.saving import check_serializable
from dehusk.report.redaction import redact_model_files, redact_result
from dehusk.rules.book import load_rules
from dehusk.runtime.isolation import map_isolated, share_workers
from dehusk.workflows.precompile import precompile_kernels
from dehusk.workflows.result import Result, open_result_writer


def mitigate(data: Any, model: Any = None, *, out: str | os.PathLike[str] | None = None, **options: Any) -> Result:
    """Train a model with and without each mitigation, select one on validation rows, and compare them on one test set.

    `data` is any input that `audit` accepts. `model` is the name of a model to train (by default "xgboost"), or a
    trained XGBoost or LightGBM model to repair, as an object or a file. The other keywords are those of `load` and the
    command's options. `out` is a directory for the report, the selected model and the files that reproduce it.
    """
    roles = pop_role_options(options)
    if model is None or (isinstance(model, str) and model.lower() in TRAINERS):
        return _train_mitigations(data, (model or "xgboost").lower(), out, roles, options)
    return _repair_model(data, model, out, roles, options)


def _train_mitigations(
    data: Any, model_name: str, out: str | os.PathLike[str] | None, roles: dict[str, Any], options: dict[str, Any]
) -> Result:
    get_trainer(model_name)  # raises MissingExtraError before any data is read
    for name in RepairSettings.model_fields.keys() - MitigationSettings.model_fields.keys():
        if (value := options.pop(name, None)) is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} applies to a supplied model, and not to {model_name}.")
    settings = MitigationSettings.from_options(options)
    request = MitigationRequest(
        settings,
        model_name=model_name,
        strategy_names=settings.resolve_strategy_names(),
        mix=None if settings.mix is None else Mix.from_ratios(settings.mix),
        rules=load_rules(settings.rules),
        overrides=Overrides.read_file(settings.verdicts),
    )
    with open_result_writer(out) as writer:
        file_descriptions = describe_exported_files(request.model_name) if writer.directory else {}
        if writer.directory:
            check_serializable(request.model_name)
            writer.check_file_names(file_descriptions)
        precompile_kernels(None, workers=settings.workers)
        loaded = open_dataset(data, roles, settings, files=settings.files)
        output = run_mitigation(loaded, request, file_descriptions)
        result = Result(**dict(output.document))
        result = redact_result(result) if settings.redact else result
        if writer.directory:
            files = export_model(
                loaded.dataset, output.model, output.dropped_columns, output.test_rows, redact=settings.redact
            )
            if settings.redact:
                result, files = redact_model_files(result, files, loaded.dataset)
            writer.write(result, files)
    return result


@share_workers()
def _repair_model(
    data: Any, model_source: Any, out: str | os.PathLike[str] | None, roles: dict[str, Any], options: dict[str, Any]
) -> Result:
    from dehusk.mitigation.repair import RepairRequest, describe_repair_files, run_repair
    from dehusk.workflows.supplied_runs import load_model_data, load_supplied_model

    settings = RepairSettings.from_options(options)
    if settings.remedies or settings.device != "cpu":
        raise InputError("--remedy and --device apply to a model that is trained by name, and not to a supplied one.")
    mix = None if settings.mix is None else Mix.from_ratios(settings.mix)
    rules, overrides = load_rules(settings.rules), Overrides.read_file(settings.verdicts)
    model = load_supplied_model(model_source, settings.to_audit_settings())
    if model.continue_training is None:
        raise InputError(
            f"{model.name} cannot be repaired: only XGBoost and LightGBM trees with a binary logistic objective "
            f"can be trained further. To train a new model, pass --model with one of {', '.join(TRAINERS)}."
        )
    with open_result_writer(out) as writer:
        if writer.directory:
            writer.check_file_names(describe_repair_files(model))
            if isinstance(model_source, str | os.PathLike) and (
                Path(model_source).expanduser().resolve().parent == writer.directory.resolve()
            ):
                raise InputError("--out contains the file of --model, which could be replaced. Choose another --out.")
        loaded, notes = load_model_data(data, model, roles, settings.to_audit_settings(), map_isolated)
        document, files = run_repair(loaded, RepairRequest(settings, model, mix, rules, overrides, notes))
        result = Result(**dict(document))
        if not writer.directory and result.mitigation:
            result = result.replace_fields(mitigation=result.mitigation.replace_fields(saved={}))
        if settings.redact:
            result, files = redact_model_files(redact_result(result), files, loaded.dataset)
        writer.write(result, files)
    return result
