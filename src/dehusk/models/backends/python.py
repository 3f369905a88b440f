"""Plain Python: any callable, and pickle or joblib files."""

import io
import re
from typing import Any

from dehusk.core.errors import InputError
from dehusk.models.backends.protocol import ModelFile, NestedModel
from dehusk.models.supplied.model import InputForm, SuppliedModel, reraise_as_input_error

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".sav")
# Pickle protocols 2 to 5; then zlib, gzip, bzip2, xz and LZ4, with which joblib compresses them.
PICKLE_SIGNATURE = re.compile(rb"\x80[\x02-\x05]|x[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x04\x22\x4d\x18")


class PythonBackend:
    """Implements `ModelBackend`."""

    name = "python"
    file_formats = "pickle or joblib"

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        return bool(PICKLE_SIGNATURE.match(header)) or suffix in PICKLE_SUFFIXES

    def matches_object(self, candidate: Any) -> bool:
        return callable(candidate)

    def load_model(self, source: ModelFile | Any) -> SuppliedModel | NestedModel:
        if isinstance(source, ModelFile):
            return NestedModel(_unpickle_file(source))
        return SuppliedModel(getattr(source, "__name__", type(source).__name__), "function", source, InputForm.TABLE)


def _unpickle_file(file: ModelFile) -> Any:
    if not file.allow_pickle:
        raise InputError(
            f"{file.name} looks like a pickle or joblib file, and loading one can execute arbitrary code. If you "
            "trust it, pass --allow-pickle (allow_pickle=True). XGBoost, LightGBM, ONNX and skops files need no flag."
        )
    import joblib

    with reraise_as_input_error(f"Cannot unpickle {file.name}"):
        return joblib.load(io.BytesIO(file.content))
