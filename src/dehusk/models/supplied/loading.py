"""Resolve `--model` to a SuppliedModel through the backend registry."""

import importlib
import os
import sys
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from dehusk.core.errors import InputError
from dehusk.models.backends.protocol import ModelFile, NestedModel
from dehusk.models.registry import find_file_backend, find_object_backend, list_file_formats
from dehusk.models.supplied.model import InputForm, ModelOptions, ModelTransform, SuppliedModel, reraise_as_input_error

MAX_FILE_BYTES = 2 << 30
HEADER_BYTES = 4096


def open_model(
    spec: Any,
    *,
    allow_pickle: bool = False,
    sparse: bool | None = None,
    malicious: str | int | None = None,
    missing: float | None = None,
    transform: ModelTransform | None = None,
    has_threshold: bool = False,
) -> SuppliedModel:
    """Load `spec`: a fitted estimator, pipeline or booster, a function, "module:name", or the path of a model file.

    `allow_pickle` permits file formats that can execute code. The other keywords are the fields of ModelOptions.
    """
    if not isinstance(spec, str | os.PathLike):
        model = _load_object(spec)
    elif os.path.isfile(path := Path(spec).expanduser()):  # noqa: PTH113 (returns False for too long a name)
        model = replace(_load_file(path, allow_pickle), name=path.name)
    elif isinstance(spec, str) and _is_import_reference(spec):
        model = replace(_load_object(_import_reference(spec)), name=spec)
    else:
        raise InputError(f"The model {os.fspath(spec)!r} is neither a file nor of the form module:function.")
    options = ModelOptions(sparse, None if malicious is None else str(malicious), missing, transform, has_threshold)
    return model if options == ModelOptions() else replace(model, options=options)


def _load_file(path: Path, allow_pickle: bool) -> SuppliedModel:
    try:
        if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:
            raise InputError(f"{path.name} has {size:,} bytes; a model file has between 1 and {MAX_FILE_BYTES:,}.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path.name}: {error.strerror}.") from None
    backend = find_file_backend(content[:HEADER_BYTES].removeprefix(b"\xef\xbb\xbf"), path.suffix.lower())
    if backend is None:
        raise InputError(
            f"{path.name} is not in a supported model format: {', '.join(list_file_formats())}. "
            "Save it in one of those, or call it from a function and pass module:function."
        )
    loaded = backend.load_model(file := ModelFile(path, content, allow_pickle))
    model = _load_object(loaded.model) if isinstance(loaded, NestedModel) else loaded
    return replace(model, sha256=file.sha256)


def _load_object(candidate: Any) -> SuppliedModel:
    if isinstance(candidate, SuppliedModel):
        return candidate
    if isinstance(candidate, type):
        raise InputError(f"{candidate.__name__} is a class. Pass a fitted instance of it, or a function.")
    type_name = type(candidate).__name__
    with reraise_as_input_error(f"Cannot use this {type_name}"):
        if (backend := find_object_backend(candidate)) is None:
            raise InputError(
                f"A {type_name} is not a model: it has no predict_proba, decision_function or predict method, and is "
                "not callable."
            )
        loaded = backend.load_model(candidate)
    return _load_object(loaded.model) if isinstance(loaded, NestedModel) else _inherit_inputs(loaded)


def _inherit_inputs(model: SuppliedModel) -> SuppliedModel:
    """Add the column names and categories of an inner model that receives the inputs of `model` unchanged."""
    for candidate in model.inner_models:
        inner = _load_object(candidate)
        if inner.feature_names is None:
            continue
        if model.stored_names is None and model.width in (None, inner.width):
            model = replace(model, form=InputForm.FRAME, width=inner.width, stored_names=inner.stored_names)
        if list(map(inner.sanitize_name, model.stored_names or ())) == inner.feature_names:
            return replace(model, sanitize_name=inner.sanitize_name, get_categories=inner.get_categories)
    return model


def _is_import_reference(spec: str) -> bool:
    module_name, colon, attribute_path = spec.partition(":")
    return bool(colon) and all(part.isidentifier() for part in f"{module_name}.{attribute_path}".split("."))


def _import_reference(spec: str) -> Any:
    """Return the object that `spec`, of the form module:name, refers to."""
    module_name, _, attribute_path = spec.partition(":")
    # The working directory stays on sys.path, because the function may import sibling modules when it is called.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    importlib.invalidate_caches()
    if module_name.endswith(".py") and Path(module_name).is_file():
        module_name = module_name.removesuffix(".py")
    with reraise_as_input_error(f"Cannot import {module_name!r} from the working directory"):
        module = importlib.import_module(module_name)
    try:
        return reduce(getattr, attribute_path.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(
            f"The module {module_name!r} has no {attribute_path!r}. "
            f"It defines {', '.join(defined[:8]) or 'no function'}."
        ) from None
