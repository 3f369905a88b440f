"""Map a trained model's matrix columns back to the table columns that its saved file reads.

Training expands a text column into one flag per level. The saved model takes the text column itself.
"""

from dataclasses import dataclass

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.matrix import MatrixLayout
from dehusk.models.supplied.columns import get_source_column_names
from dehusk.models.supplied.model import find_generated_prefix


@dataclass(frozen=True)
class SavedInputs:
    """The input columns of a saved model, in the table's order."""

    sources: Array  # (inputs,) table column indices
    names: list[str]
    categories: dict[int, tuple[str, ...]]  # the levels of each text column, by input index
    input_indices: Array  # (matrix columns,) the input from which each matrix column derives
    levels: Array  # (matrix columns,) index into that input's categories, or NO_LEVEL

    @classmethod
    def from_layout(cls, layout: MatrixLayout, dataset: Dataset) -> SavedInputs:
        names, sources = get_source_column_names(dataset), np.unique(layout.sources)
        if find_generated_prefix([names[source] for source in sources]) is not None:
            sources = dataset.inputs  # f0, f1, ... are matched by position, so no column may be omitted
        columns = (dataset.table.columns[source] for source in sources.tolist())
        categories = {index: column.categories for index, column in enumerate(columns) if column.categories is not None}
        input_indices = np.searchsorted(sources, layout.sources)
        return cls(sources, [names[source] for source in sources], categories, input_indices, layout.levels)
