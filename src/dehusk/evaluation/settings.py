"""The options that workflows share, validated before any work starts."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from dehusk.core.errors import InputError
from dehusk.core.options import wrap_in_list
from dehusk.features.registry import list_feature_set_names
from dehusk.schema.base import Document
from dehusk.surrogate.selection import SurrogateSettings


def _check_feature_set_name(name: str) -> str:
    if name not in (names := list_feature_set_names()):
        raise PydanticCustomError("feature_set", "Input should be one of {names}", {"names": ", ".join(names)})
    return name


FeatureSetName = Annotated[str, AfterValidator(_check_feature_set_name)]


class ValidatedOptions(Document):
    """Each field is a keyword in Python, and the same option on the command line."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Validate `options`, where None selects the default. Raises InputError that names the option."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0])
            if detail["type"] == "extra_forbidden":
                raise InputError(
                    f"There is no option {name!r}. The options are {', '.join(cls.model_fields)}."
                ) from None
            raise InputError(f"--{name.replace('_', '-')} is {detail['input']!r}: {detail['msg']}.") from None


class Settings(ValidatedOptions):
    seed: int = 0
    redact: bool = False
    verdicts: Path | None = None
    rules: tuple[Path, ...] = ()
    features: FeatureSetName | None = None  # to extract, where the data are files
    entry_name: Literal["original", "patched"] = "original"
    workers: int | None = Field(default=None, ge=1)
    cape: tuple[Path, ...] = ()
    capa: tuple[Path, ...] = ()
    exclude: Path | None = None
    split: Literal["random", "time"] = "random"
    rows: int | None = None
    params: dict[str, Any] = Field(default_factory=dict)  # for the trainer
    device: str = "cpu"
    method: str = "steady"
    inner: int = 20
    outer: int = 10
    sample_fraction: float = 0.1

    _wrap_paths = field_validator("rules", "cape", "capa", mode="before")(wrap_in_list)

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        settings = super().from_options(options)
        settings.create_procedure()
        return settings

    def create_procedure(self) -> SurrogateSettings:
        return SurrogateSettings(self.method, self.inner, self.outer, self.sample_fraction)

    def dump_for_provenance(self) -> dict[str, Any]:
        """Return the options as JSON values. Paths keep only their name, since a directory can identify its owner."""

        def strip_directories(value: Any) -> Any:
            if isinstance(value, tuple):
                return [strip_directories(item) for item in value]
            return value.name if isinstance(value, Path) else value

        dumped = self.model_dump(mode="json", exclude={"workers", "scheduler"}, fallback=repr)
        return {
            name: strip_directories(original) if isinstance(original := getattr(self, name), Path | tuple) else value
            for name, value in dumped.items()
        }


class AuditSettings(Settings):
    mix: str | tuple[float, ...] | None = None
    runs: int = 5
    files: Path | None = None
    scores: str | None = None
    by: tuple[str, ...] = ()
    scheduler: str | None = None
    threshold: float | None = None
    fpr: float | None = Field(default=None, gt=0, lt=1)
    model_input: Literal["table", "sparse", "bytes"] = "table"
    model_malicious: str | int | None = None
    model_transform: Literal["none", "signed-log"] | None = None
    missing: float | None = Field(default=None, allow_inf_nan=True)
    allow_pickle: bool = False
    save_models: bool = False
    ablations: int = Field(default=3, ge=0, le=100)
    swaps: bool = True
    max_false_positive_rate: float | None = Field(default=None, ge=0, le=1)
    max_artifact_reliance: float | None = Field(default=None, ge=0, le=1)

    _wrap_by = field_validator("by", mode="before")(wrap_in_list)
