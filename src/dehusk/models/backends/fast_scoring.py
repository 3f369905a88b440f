"""Score large batches with a kernel that gives the library's output bit for bit, several times faster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dehusk.core.arrays import Array
from dehusk.models.tree_arrays import TreeArrays
from dehusk.runtime.threads import get_thread_count, map_in_threads

MIN_ROWS = 32
MAX_BLOCK_ROWS = 256
CHECKED_ROW_COUNT = 4  # of each batch, evenly spaced


@dataclass(frozen=True)
class FastScorer:
    """Replaces `predict`, LightGBM's function of (rows, inputs), for a model with one output.

    `slope` is that of the sigmoid, or 0 if `predict` returns margins. `predict` itself scores a small or sparse batch,
    and any batch in which a checked row's output differs.
    """

    predict: Callable[[Any], Array]
    export_trees: Callable[[], TreeArrays | None]
    slope: float

    def __call__(self, rows: Any) -> Array:
        is_supported = isinstance(rows, np.ndarray) and rows.dtype in (np.float32, np.float64) and len(rows) >= MIN_ROWS
        if not is_supported or not (trees := self.export_trees()):
            return self.predict(rows)
        checked = np.linspace(0, len(rows) - 1, CHECKED_ROW_COUNT).astype(np.int64)
        expected = self.predict(rows[checked])  # first, so that the library rejects a wrong number of inputs
        blocks = np.array_split(rows, max(get_thread_count(), -(-len(rows) // MAX_BLOCK_ROWS)))
        outputs = np.concatenate(map_in_threads(lambda block: self._score_block(trees, block), blocks))
        if not np.array_equal(outputs[checked], expected.ravel()):
            return self.predict(rows)
        return outputs.reshape(-1, *expected.shape[1:])

    def _score_block(self, trees: TreeArrays, rows: Array) -> Array:
        from scipy.special import expit  # unlike numpy's exp, it rounds as the C library does

        inputs = np.empty((rows.shape[1], len(rows), 2))
        inputs[:, :, 0] = inputs[:, :, 1] = rows.T
        sums = trees.sum_leaves(inputs)[:, 0]
        return expit(self.slope * sums) if self.slope else sums
