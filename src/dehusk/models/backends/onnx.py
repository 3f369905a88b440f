"""ONNX: files whose graph has one input of shape (rows, columns), or one named input for each column."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError, require_extra
from dehusk.models.backends.isolated_loading import load_validated_model
from dehusk.models.backends.protocol import ModelFile
from dehusk.models.supplied.model import InputForm, ScoringMethod, SuppliedModel
from dehusk.runtime.threads import get_thread_count

NUMPY_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(string)": "object"}


class OnnxBackend:
    """Implements `ModelBackend`."""

    name = "onnx"
    file_formats = "ONNX"

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        return header.startswith(b"\x08") or suffix == ".onnx"  # 0x08 is the protobuf tag of ir_version

    def matches_object(self, candidate: Any) -> bool:
        return False

    def load_model(self, source: ModelFile) -> SuppliedModel:
        require_extra("An ONNX model", "onnx", "onnx", "onnxruntime")
        return load_validated_model(source, partial(_parse_model, source.path.absolute()), "ONNX")


def _parse_model(path: Path, content: bytes) -> SuppliedModel:
    """The session is created from `path`, so that external weights are read from the model's own directory."""
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_thread_count(), 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs, output = session.get_inputs(), _select_score_output(session.get_outputs())
    widths = [_get_input_width(entry) for entry in inputs]
    if len(inputs) > 1 and set(widths) != {1}:
        raise InputError("it has several inputs that are not one column each; wrap it in a function")
    dtypes = [NUMPY_TYPES.get(entry.type, entry.type[len("tensor(") : -1]) for entry in inputs]
    fixed_batch_size = inputs[0].shape[0] if inputs[0].shape and isinstance(inputs[0].shape[0], int) else 0
    label_output = next((entry for entry in session.get_outputs() if _is_label_output(entry)), None)
    classes = _read_classes(onnx.load_model_from_string(content).graph, label_output)

    def run_session(output_name: str, arrays: list[Array]) -> Array:
        result = session.run([output_name], {entry.name: array for entry, array in zip(inputs, arrays, strict=True)})[0]
        if isinstance(result, list):  # ZipMap output: a map from class to probability for each row
            return np.array([[row[key] for key in classes or sorted(row)] for row in result])
        return np.asarray(result)

    def predict_output(output_name: str, rows: Any) -> Array:
        arrays = [rows] if len(inputs) == 1 else [rows.iloc[:, [index]].to_numpy() for index in range(len(inputs))]
        arrays = [
            _cast_input(array, dtype, len(entry.shape))
            for array, dtype, entry in zip(arrays, dtypes, inputs, strict=True)
        ]
        if fixed_batch_size <= 0:
            return run_session(output_name, arrays)
        # A graph exported with a fixed batch size accepts no other, so the last batch is padded with its last row.
        padded_count = -(-len(rows) // fixed_batch_size) * fixed_batch_size
        batches = np.minimum(np.arange(padded_count), len(rows) - 1).reshape(-1, fixed_batch_size)
        results = [
            run_session(output_name, [array[batch] for array in arrays]).reshape(fixed_batch_size, -1)
            for batch in batches
        ]
        return np.concatenate(results)[: len(rows)]

    def predict_reversed(rows: Any) -> Array:
        scores = predict_output(output.name, rows).reshape(len(rows), -1)
        return scores[:, ::-1] if scores.shape[1] == 2 else -scores

    # Converted support vector machines output margins, some of them with the classes in reverse order.
    alternatives = [
        ScoringMethod(partial(predict_output, output.name), 0.0, {"output": output.name}),
        ScoringMethod(predict_reversed, 0.0, {"output": output.name, "reversed": True}),
    ]
    return SuppliedModel(
        "ONNX graph",
        "onnx",
        partial(predict_output, output.name),
        InputForm.EXACT if len(inputs) == 1 else InputForm.FRAME,
        width=widths[0] if len(inputs) == 1 else len(inputs),
        stored_names=None if len(inputs) == 1 else [entry.name for entry in inputs],
        sanitize_name=_sanitize_name,
        classes=classes,
        predict_labels=partial(predict_output, label_output.name) if label_output and classes else None,
        alternative_methods=alternatives,
        settings={"output": output.name},
    )


def _sanitize_name(name: str) -> str:
    """Return the identifier that ONNX converters derive from the column name `name`."""
    return re.sub(r"^(?=\d)", "_", re.sub(r"[^\w+]", "_", name))


def _cast_input(values: Array, dtype: str, rank: int) -> Array:
    values = values.astype(str) if dtype == "object" else values
    return np.ascontiguousarray(values[:, 0] if rank == 1 else values, dtype)


def _get_input_width(entry: Any) -> int | None:
    if len(entry.shape) > 2:
        raise InputError(f"its input {entry.name!r} is {entry.shape}, not (rows, columns); wrap it in a function")
    width = entry.shape[1] if len(entry.shape) == 2 else 1 if entry.shape else None
    return width if isinstance(width, int) else None


def _select_score_output(outputs: list[Any]) -> Any:
    candidates = [entry for entry in outputs if "float" in entry.type or "double" in entry.type] or outputs
    probabilities = [entry for entry in candidates if "prob" in entry.name.lower()]
    if len(candidates) > 1 and len(probabilities) != 1:
        names = ", ".join(repr(entry.name) for entry in candidates)
        raise InputError(f"any of its outputs {names} may be the score; wrap it in a function that selects one")
    return (probabilities or candidates)[0]


def _is_label_output(entry: Any) -> bool:
    return entry.type in ("tensor(int64)", "tensor(string)") and "label" in entry.name.lower()


def _read_classes(graph: Any, label_output: Any) -> list[Any] | None:
    """Return the class labels, which converters store in a constant or on a classifier or ZipMap node.

    An ensemble also stores its members' encoded classes, so the last list of the type of `label_output` is used.
    """
    from onnx import helper, numpy_helper

    constants = {tensor.name: tensor for tensor in graph.initializer if "classes" in tensor.name}
    label_lists = []
    for node in graph.node:
        attributes = [entry for entry in node.attribute if entry.name.startswith("classlabels_")]
        for labels in map(helper.get_attribute_value, attributes):
            label_lists.append([label.decode() if isinstance(label, bytes) else label for label in labels])
        if node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] in constants:
            label_lists.append(numpy_helper.to_array(constants[node.input[0]]).ravel().tolist())
    if label_output is not None:
        is_text = label_output.type == "tensor(string)"
        label_lists = [labels for labels in label_lists if labels and isinstance(labels[0], str) == is_text]
    return label_lists[-1] if label_lists else None
