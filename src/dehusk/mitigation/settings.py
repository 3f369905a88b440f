"""The options of a mitigation."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from dehusk.core.errors import InputError
from dehusk.core.options import wrap_in_list
from dehusk.evaluation.settings import AuditSettings, Settings
from dehusk.mitigation.strategies import STRATEGIES
from dehusk.schema.mitigation import BASELINE


class MitigationSettings(Settings):
    mix: str | tuple[float, ...] | None = None
    files: Path | None = None
    remedies: tuple[str, ...] = ()  # the strategies to try; empty selects all

    _wrap_remedies = field_validator("remedies", mode="before")(wrap_in_list)

    def resolve_strategy_names(self) -> list[str]:
        """Return the requested keys of STRATEGIES in order of preference. Raise InputError for an unknown name."""
        if unknown := [name for name in self.remedies if name != BASELINE and name not in STRATEGIES]:
            raise InputError(f"--remedy {unknown[0]!r} is unknown. The mitigations are {', '.join(STRATEGIES)}.")
        return [name for name in STRATEGIES if name in (self.remedies or STRATEGIES)]

    def to_audit_settings(self) -> AuditSettings:
        """Return the settings of the selected model's audit, which has one run."""
        return AuditSettings(runs=1, **{name: value for name, value in self if name != "remedies"})


class RepairSettings(MitigationSettings):
    """The options of a mitigation of a supplied model."""

    threshold: float | None = Field(default=None, gt=0, lt=1)
    model_input: Literal["table", "sparse"] = "table"
    model_malicious: str | int | None = None
    missing: float | None = Field(default=None, allow_inf_nan=True)
    model_transform: Literal["signed-log", "none"] | None = None
    allow_pickle: bool = False
