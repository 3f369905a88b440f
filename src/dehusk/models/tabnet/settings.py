"""TabNet's settings. This module does not need PyTorch."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from dehusk.core.errors import InputError
from dehusk.schema.base import Document

DEFAULT_SCREENING_LIMIT = 320
FILE_SIGNATURE = b"dehusk-tabnet"


class TabNetSettings(Document):
    """The hyperparameters, documented in docs/tabnet.md. Names shared with pytorch-tabnet have the same meaning."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Architecture
    n_d: int = Field(default=16, ge=1, le=512)
    n_a: int = Field(default=16, ge=1, le=512)
    n_steps: int = Field(default=3, ge=1, le=32)
    n_shared: int = Field(default=2, ge=1, le=16)
    n_independent: int = Field(default=2, ge=0, le=16)
    gamma: float = Field(default=1.3, ge=1, le=10)
    virtual_batch_size: int = Field(default=256, ge=2)
    momentum: float = Field(default=0.2, gt=0, le=1)

    # Input preprocessing
    scaling: Literal["rank", "none"] = "rank"
    input_norm: Literal["fixed", "batch"] = "fixed"

    # Initialisation
    initial_gain: float = Field(default=0.3, gt=0)
    initial_attention: float = Field(default=0.3, gt=0)
    head_start: float = Field(default=1.0, ge=0)

    # Optimisation
    learning_rate: float = Field(default=0.02, gt=0)
    schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: float = Field(default=0.0, ge=0)
    shrinkage: float = Field(default=0.5, ge=0)
    lambda_sparse: float = Field(default=1e-3, ge=0)
    clip_value: float = Field(default=1.0, ge=0)
    batch_size: int = Field(default=256, ge=2)
    min_batches: int = Field(default=20, ge=1)
    group_step: float = Field(default=0.05, ge=0, le=10)

    # Early stopping
    max_epochs: int = Field(default=10, ge=1)
    patience: int = Field(default=10, ge=0)
    stop_on: Literal["loss", "auc"] = "loss"

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, Any]) -> TabNetSettings:
        """Return the defaults with `overrides` applied. Raises InputError for an unknown name or an invalid value."""
        try:
            return cls.model_validate(dict(overrides))
        except ValidationError as error:
            detail = error.errors()[0]
            name = detail["loc"][0]
            if name not in cls.model_fields:
                raise InputError(f"TabNet has no setting {name!r}. It has {', '.join(cls.model_fields)}.") from None
            raise InputError(f"TabNet's setting {name} is {detail['input']!r}. {detail['msg']}.") from None


# The paper's values, and pytorch-tabnet's defaults for those that it does not state.
PAPER_SETTINGS: Mapping[str, Any] = {
    "n_d": 16,
    "n_a": 16,
    "n_steps": 3,
    "virtual_batch_size": 128,
    "momentum": 0.02,
    "scaling": "none",
    "input_norm": "batch",
    "initial_gain": 1.0,
    "initial_attention": 1.0,
    "head_start": 0.0,
    "learning_rate": 1e-3,
    "schedule": "constant",
    "weight_decay": 1e-5,
    "shrinkage": 0.0,
    "batch_size": 1024,
    "min_batches": 1,
    "max_epochs": 100,
    "patience": 10,
    "stop_on": "auc",
}
