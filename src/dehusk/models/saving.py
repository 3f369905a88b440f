"""Serialise a trained model in its library's format, so that it reads the table's columns by name."""

from dehusk.core.dataset import Dataset
from dehusk.models.registry import get_trainer, get_training_backend
from dehusk.models.training import TrainedModel


def check_serializable(model_name: str) -> None:
    """Raise MissingExtraError if serialising the model `model_name` needs a package that is not installed."""
    if check_dependencies := get_trainer(model_name).check_serialization_dependencies:
        check_dependencies()


def serialize_trained_model(trained: TrainedModel, dataset: Dataset) -> bytes:
    """Return the content of the file `Trainer.file_name` for a model that was trained on columns of `dataset`."""
    return get_training_backend(trained.name).serialize_model(trained, dataset)
