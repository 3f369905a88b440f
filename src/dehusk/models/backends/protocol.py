"""The interface that a model library implements. `dehusk.models.registry` holds the implementations."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from dehusk.core.dataset import Dataset
from dehusk.models.supplied.model import SuppliedModel
from dehusk.models.training import FitResult, TrainedModel, Trainer, TrainingInput


@dataclass(frozen=True)
class ModelFile:
    """The untrusted content of a model file."""

    path: Path
    content: bytes = field(repr=False)
    allow_pickle: bool  # whether the user permits deserialisation that can execute code

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


@dataclass(frozen=True)
class NestedModel:
    """A Python object found inside a file or a meta-estimator. It is matched against all backends again."""

    model: Any


class ModelBackend(Protocol):
    """Loads the models of one library from files and from Python objects."""

    @property
    def name(self) -> str:
        """The unique key in the registry."""

    @property
    def file_formats(self) -> str | None:
        """The file formats that it reads, as listed in error messages; None if it reads no files."""

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        """Return whether it reads a file, given the first 4 KiB without a UTF-8 BOM and the lower-case suffix."""

    def matches_object(self, candidate: Any) -> bool:
        """Return whether `load_model` accepts the Python object `candidate`."""

    def load_model(self, source: ModelFile | Any) -> SuppliedModel | NestedModel:
        """Load a matched file or object, without modifying it. Raise InputError if it cannot be used."""


@runtime_checkable
class TrainableBackend(ModelBackend, Protocol):
    """A backend that also trains models and serialises them."""

    @property
    def trainers(self) -> Mapping[str, Trainer]:
        """The models that it trains, by the lower-case name that `--model` takes."""

    def train_model(self, model_name: str, training_input: TrainingInput) -> FitResult:
        """Train the model `model_name`, a key of `trainers`. The result must depend only on `training_input`."""

    def serialize_model(self, trained: TrainedModel, dataset: Dataset) -> bytes:
        """Return a file that `load_model` reads, and that gives the same scores from the columns of `dataset`."""
