"""TabNet: the network in `dehusk.models.tabnet`, and its file format."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dehusk.core.arrays import Array, pack_bits
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError, require_extra
from dehusk.core.matrix import NO_LEVEL, Matrix, MatrixLayout
from dehusk.models.backends.protocol import ModelFile
from dehusk.models.supplied.model import InputForm, SuppliedModel
from dehusk.models.tabnet.settings import DEFAULT_SCREENING_LIMIT, FILE_SIGNATURE, PAPER_SETTINGS
from dehusk.models.training import FitResult, TrainedModel, Trainer, TrainingInput


class TabNetBackend:
    """Implements `TrainableBackend`."""

    name = "tabnet"
    file_formats = "dehusk's TabNet"
    trainers: Mapping[str, Trainer] = {
        "tabnet": Trainer(
            "model.tabnet",
            "dehusk's TabNet format",
            min_accuracy=0.90,
            screening_limit=DEFAULT_SCREENING_LIMIT,
            paper_settings=PAPER_SETTINGS,
            supports_groups=True,
            check_training_dependencies=partial(require_extra, "TabNet", "tabnet", "torch"),
        )
    }

    def matches_file_header(self, header: bytes, suffix: str) -> bool:
        return header.startswith(FILE_SIGNATURE)

    def matches_object(self, candidate: Any) -> bool:
        return False

    def load_model(self, source: ModelFile) -> SuppliedModel:
        require_extra("A saved TabNet", "tabnet", "torch")
        try:
            return _parse_model(source.content)
        except InputError as error:
            raise InputError(f"{source.name} cannot be used as a TabNet: {error}. Copy or save it again.") from None

    def train_model(self, model_name: str, training_input: TrainingInput) -> FitResult:
        from dehusk.models.tabnet.training import train_tabnet

        return train_tabnet(training_input)

    def serialize_model(self, trained: TrainedModel, dataset: Dataset) -> bytes:
        from dehusk.models.tabnet.storage import to_bytes

        return to_bytes(trained.fit.native, trained.layout, dataset.table)


def _parse_model(content: bytes) -> SuppliedModel:
    from dehusk.models.tabnet.storage import from_bytes

    header, scorer = from_bytes(content)
    source_names = [flag.column for flag in header.flags] + [number.column for number in header.numbers]
    index_by_name = {name: index for index, name in enumerate(dict.fromkeys(source_names))}
    sources, levels = np.array([index_by_name[name] for name in source_names]), np.full(len(source_names), NO_LEVEL)
    categories: defaultdict[int, list[str]] = defaultdict(list)
    for flag_index, flag in enumerate(header.flags):
        if flag.level is not None:
            column_levels = categories[index_by_name[flag.column]]
            levels[flag_index] = len(column_levels)
            column_levels.append(flag.level)
    n_flags = len(header.flags)
    layout, is_binary = MatrixLayout(sources, levels, n_flags), levels[:n_flags] == NO_LEVEL

    def predict_rows(rows: Array) -> Array:
        flags, numbers = np.split(rows.T[sources], [n_flags])
        if (is_invalid := is_binary & ((flags != 0) & (flags != 1) & ~np.isnan(flags)).any(axis=1)).any():
            raise InputError(
                f"This TabNet was trained with {source_names[is_invalid.argmax()]!r} as 0 or 1, and that column has "
                "other values in the table. Use a table of the kind that it was trained on, or train it again."
            )
        return scorer(Matrix(layout, pack_bits(flags == np.where(is_binary, 1, levels[:n_flags])[:, None]), numbers))

    return SuppliedModel(
        "TabNet",
        "tabnet",
        predict_rows,
        InputForm.EXACT,
        width=len(index_by_name),
        stored_names=list(index_by_name),
        may_generate_names=False,
        threshold=header.threshold,
        get_categories=lambda _text_indices: categories,
        settings=header.settings.model_dump(),
    )
