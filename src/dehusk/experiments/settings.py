"""The options of a study. Each is also a key of its TOML file."""

import hashlib
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from dehusk.core.errors import InputError
from dehusk.core.options import wrap_in_list
from dehusk.data.cohorts import MAX_RUNS, Mix
from dehusk.evaluation.settings import FeatureSetName, Settings
from dehusk.models.registry import TRAINERS, get_trainer
from dehusk.schema.base import Document

PACKED = "packed"
ANY_ATTRIBUTE = "*"  # the key of `mix` that applies to every swept attribute
PAPER_MODELS = ("tabnet", "xgboost")


class DataEntry(Document):
    """One `[[data]]` table of the TOML file. Its values override the options that apply to all datasets."""

    path: Path | None = None
    name: str | None = Field(default=None, min_length=1)
    digest: str | None = None  # data with a different digest is rejected
    features: FeatureSetName | None = None
    files: Path | None = None
    label: str | None = None
    malicious: str | int | None = None
    packed: str | None = None
    group: str | None = None
    drop: tuple[str, ...] | None = None
    keep: tuple[str, ...] | None = None

    _wrap_column_names = field_validator("drop", "keep", mode="before")(wrap_in_list)


class StudySettings(Settings):
    model: tuple[str, ...] = Field(default=PAPER_MODELS, min_length=1)
    runs: int = Field(default=5, ge=1, le=MAX_RUNS)
    rows: int | None = Field(default=None, ge=1)
    paper: bool = False
    sweep: tuple[str, ...] = Field(default=(PACKED,), min_length=1)
    mix: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # by attribute
    files: Path | None = None
    swaps: bool = True

    _wrap_names = field_validator("model", "sweep", mode="before")(wrap_in_list)

    @field_validator("model", "sweep")
    @classmethod
    def _remove_duplicates(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @field_validator("model")
    @classmethod
    def _validate_model_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in names if name.lower() not in TRAINERS]:
            raise ValueError(f"a study trains {', '.join(TRAINERS)}, and not {unknown[0]!r}")
        return tuple(dict.fromkeys(name.lower() for name in names))

    @field_validator("mix", mode="before")
    @classmethod
    def _group_mixes_by_attribute(cls, value: Any) -> Any:
        table = value if isinstance(value, dict) else {ANY_ATTRIBUTE: value}
        return {attribute: wrap_in_list(mixes) for attribute, mixes in table.items()}

    @field_validator("mix")
    @classmethod
    def _normalise_mixes(cls, table: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {name: tuple(dict.fromkeys(str(Mix.from_ratios(mix)) for mix in mixes)) for name, mixes in table.items()}

    @model_validator(mode="before")
    @classmethod
    def _apply_paper_method(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {"method": "published"} | options if options.get("paper") else options

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Validate `options`, and group `params` by model name. Raise InputError for an invalid option."""
        settings = super().from_options(options)
        if unswept := settings.mix.keys() - {ANY_ATTRIBUTE, *settings.sweep}:
            raise InputError(f"mix.{min(unswept)} is for an attribute that is not swept. Add it to sweep.")
        return super().from_options(options | {"params": _group_params_by_model(settings.params, settings.model)})

    def get_mixes(self, attribute: str) -> list[Mix]:
        """Return the mixes requested for `attribute`. An empty list selects the defaults."""
        return [Mix.from_ratios(mix) for mix in self.mix.get(attribute, self.mix.get(ANY_ATTRIBUTE, ()))]

    def get_model_params(self, model_name: str) -> dict[str, Any]:
        """Return the training parameters of `model_name`: the user's, over the published ones if `paper` is set."""
        published = {"screen": 0, **get_trainer(model_name).paper_settings} if self.paper else {}
        return published | self.params.get(model_name, {})

    def compute_file_digests(self) -> dict[str, str]:
        """Return the SHA-256 digest of the files of each of `rules`, `verdicts` and `exclude` that is set."""
        digests = {}
        for option, paths in (("rules", self.rules), ("verdicts", [self.verdicts]), ("exclude", [self.exclude])):
            try:
                if file_digests := [hashlib.sha256(path.read_bytes()).digest() for path in paths if path]:
                    digests[option] = hashlib.sha256(b"".join(file_digests)).hexdigest()
            except OSError as error:
                raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return digests


def _group_params_by_model(params: dict[str, Any], models: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Accept {"xgboost": {"max_depth": 6}} or {"xgboost.max_depth": 6}; with one model, also {"max_depth": 6}."""
    grouped: dict[str, dict[str, Any]] = {}
    default_model = models[0] if len(models) == 1 else ""
    for key, value in params.items():
        prefix, separator, name = key.rpartition(".")
        if isinstance(value, dict):
            model, model_params = key, value
        else:
            model, model_params = prefix if separator else default_model, {name: value}
        if model not in models:
            raise InputError(
                f"params.{key} is for none of the study's models, which are {', '.join(models)}. "
                f"Name the model first, as in {models[-1]}.screen."
            )
        for name, param in model_params.items():
            if not isinstance(param, str | int | float | list):
                raise InputError(f"params.{model}.{name} is {param!r}; expected a number, a string or a boolean.")
        grouped[model] = grouped.get(model, {}) | model_params
    return grouped
