"""Find the bytes that a cell of a histogram counts, by their rank among those bytes."""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.bit_matrix import popcount
from dehusk.kernels.byte_masks import MASK_BYTES, match_byte_range
from dehusk.kernels.compiling import compile_kernel


@compile_kernel(_nrt=False)
def find_ranked_bytes(
    data: Array, counts: Array, bins: Array, step: int, shift: int, cells: Array, ranks: Array
) -> None:
    """Replace each rank by the offset in `data` of the byte that has it.

    Args:
        counts: (windows, 256 >> `shift`) int32, of each value of byte >> `shift`. Window i starts at i * `step`.
        bins: (windows,) the histogram's row to which each window adds its counts.
        cells: (cells, 2) the row and the value of each cell.
        ranks: (cells, max hits), ascending in each line, which ends with negative entries if it has fewer.
    """
    for cell in range(len(cells)):
        row, value = cells[cell, 0], cells[cell, 1]
        hit = preceding_count = 0
        for window in range(len(counts)):
            if bins[window] != row:
                continue
            offset, rank = window * step, preceding_count
            preceding_count += counts[window, value]
            while hit < ranks.shape[1] and 0 <= ranks[cell, hit] < preceding_count:
                while offset + MASK_BYTES <= len(data):
                    block_count = popcount(match_byte_range(data, offset, value << shift, 1 << shift))
                    if rank + block_count > ranks[cell, hit]:
                        break
                    offset, rank = offset + MASK_BYTES, rank + block_count
                while rank <= ranks[cell, hit]:
                    rank += data[np.uint64(offset)] >> shift == value
                    offset += 1
                ranks[cell, hit] = offset - 1
                hit += 1
