"""The interface through which an audit calls a trained or supplied classifier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dehusk.core.arrays import Array
from dehusk.core.table import Table
from dehusk.models.tree_arrays import BoundTrees

if TYPE_CHECKING:
    from dehusk.models.training import TrainedModel


@dataclass(frozen=True)
class Detector:
    """A classifier bound to the columns of one dataset."""

    name: str
    columns: Array  # ascending indices of the table columns that the model receives
    # (table, rows) -> (rows,) float64, higher for more malicious. `table` has the dataset's columns, but may be a
    # subset of its rows with permuted values. The function limits its batch size itself.
    score: Callable[[Table, Array], Array]
    threshold: float = 0.5  # a row is predicted malicious if score >= threshold
    settings: Mapping[str, Any] = field(default_factory=dict)  # JSON values, stored in the result
    importances: Mapping[str, float] = field(default_factory=dict)  # the library's importances, by column name
    can_rescore: bool = True  # False if scores are precomputed by row, so that modified rows cannot be scored
    score_bytes: Callable[[list[bytes]], Array] | None = None  # set for a model that reads whole files
    paths: Sequence[Path] = ()  # with `score_bytes`: the file of each row
    load_trees: Callable[[], BoundTrees | None] | None = None  # returns None if the model is not a sum of trees
    trained: TrainedModel | None = None  # set if dehusk trained the model
    find_split_columns: Callable[[], Array | None] | None = None  # returns None unless only those can change a score

    @cached_property
    def used_columns(self) -> Array:
        """Ascending indices of the table columns that can change a score."""
        split_columns = self.find_split_columns() if self.find_split_columns else None
        return self.columns if split_columns is None else split_columns
