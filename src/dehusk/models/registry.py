"""The registry of model backends. To add a library, implement `ModelBackend` in one module and register it."""

from typing import Any

from dehusk.core.errors import InputError
from dehusk.models.backends.lightgbm import LightGBMBackend
from dehusk.models.backends.onnx import OnnxBackend
from dehusk.models.backends.protocol import ModelBackend, TrainableBackend
from dehusk.models.backends.python import PythonBackend
from dehusk.models.backends.sklearn import SklearnBackend
from dehusk.models.backends.tabnet import TabNetBackend
from dehusk.models.backends.xgboost import XGBoostBackend
from dehusk.models.training import Trainer

# In matching order. Backends that match by file suffix or by duck typing follow the specific ones.
_BACKENDS: list[ModelBackend] = [
    XGBoostBackend(),
    LightGBMBackend(),
    SklearnBackend(),
    TabNetBackend(),
    OnnxBackend(),
    PythonBackend(),
]


def _get_trainers(backend: ModelBackend) -> dict[str, Trainer]:
    return dict(backend.trainers) if isinstance(backend, TrainableBackend) else {}


# An index of the registered backends' trainers by model name, which `register_backend` keeps current.
TRAINERS = {name: trainer for backend in _BACKENDS for name, trainer in _get_trainers(backend).items()}


def register_backend(backend: ModelBackend) -> None:
    """Register `backend` in this process. It is matched before all earlier backends.

    Raises ValueError if its name, or the name of a model that it trains, is already registered.
    """
    trainers = _get_trainers(backend)
    if any(registered.name == backend.name for registered in _BACKENDS):
        raise ValueError(f"A backend named {backend.name!r} is already registered.")
    if duplicates := sorted(trainers.keys() & TRAINERS.keys()):
        raise ValueError(f"The backend {backend.name!r} trains {duplicates[0]!r}, which is already registered.")
    _BACKENDS.insert(0, backend)
    TRAINERS.update(trainers)


def unregister_backend(backend: ModelBackend) -> None:
    """Remove a registered `backend` and its trainers."""
    _BACKENDS.remove(backend)
    for name in _get_trainers(backend):
        del TRAINERS[name]


def find_file_backend(header: bytes, suffix: str) -> ModelBackend | None:
    """Return the first backend whose `matches_file_header(header, suffix)` is true."""
    return next((backend for backend in _BACKENDS if backend.matches_file_header(header, suffix)), None)


def find_object_backend(candidate: Any) -> ModelBackend | None:
    """Return the first backend whose `matches_object(candidate)` is true."""
    return next((backend for backend in _BACKENDS if backend.matches_object(candidate)), None)


def list_file_formats() -> list[str]:
    return [backend.file_formats for backend in _BACKENDS if backend.file_formats]


def get_trainer(name: str) -> Trainer:
    """Return the trainer of the model `name`. Raises InputError if it is unknown, or MissingExtraError."""
    if name not in TRAINERS:
        raise InputError(f"There is no model called {name!r}. The models that dehusk trains are {', '.join(TRAINERS)}.")
    trainer = TRAINERS[name]
    if trainer.check_training_dependencies:
        trainer.check_training_dependencies()
    return trainer


def get_training_backend(name: str) -> TrainableBackend:
    """Return the backend that trains the model `name`. Raises as `get_trainer` does."""
    get_trainer(name)
    return next(backend for backend in _BACKENDS if isinstance(backend, TrainableBackend) and name in backend.trainers)
