"""A complete model backend in one module: a nearest-centroid classifier with its own file format."""

import json
from dataclasses import asdict, dataclass

import numpy as np

from dehusk.models.backends.protocol import ModelFile
from dehusk.models.backends.saved_inputs import SavedInputs
from dehusk.models.supplied.model import InputForm, SuppliedModel
from dehusk.models.training import FitResult, Trainer

SIGNATURE = b"toy-centroid\n"


@dataclass(frozen=True)
class CentroidModel:
    """Scores a row by its signed distance from the hyperplane halfway between the two class centroids."""

    weights: list[float]
    intercept: float
    column_names: list[str] | None = None

    def predict(self, rows):
        return 1 / (1 + np.exp(-(np.asarray(rows, np.float32) @ np.array(self.weights) + self.intercept)))


class CentroidBackend:
    """Implements `TrainableBackend` for tables of numbers without missing values."""

    name = "toy"
    file_formats = "toy centroid"

    def __init__(self):
        self.trainers = {"centroid": Trainer("model.centroid", "the toy centroid format")}

    def matches_file_header(self, header, suffix):
        return header.startswith(SIGNATURE)

    def matches_object(self, candidate):
        return isinstance(candidate, CentroidModel)

    def load_model(self, source):
        if isinstance(source, ModelFile):
            source = CentroidModel(**json.loads(source.content.removeprefix(SIGNATURE)))
        return SuppliedModel(
            "centroid model",
            self.name,
            source.predict,
            InputForm.EXACT,
            width=len(source.weights),
            stored_names=source.column_names,
            threshold=0.5,
        )

    def train_model(self, model_name, training_input):
        values = training_input.train.to_dense().astype(np.float64)
        benign, malicious = (values[training_input.train_labels == label].mean(axis=0) for label in (0, 1))
        weights = (malicious - benign) / values.var(axis=0)
        model = CentroidModel(weights.tolist(), float(-weights @ (benign + malicious) / 2))
        importances = np.abs(weights) * values.std(axis=0)
        return FitResult(lambda matrix: model.predict(matrix.to_dense()), {"metric": "diagonal"}, importances, model)

    def serialize_model(self, trained, dataset):
        inputs = SavedInputs.from_layout(trained.layout, dataset)
        column_names = [inputs.names[index] for index in inputs.input_indices]
        return SIGNATURE + json.dumps(asdict(trained.fit.native) | {"column_names": column_names}).encode()
