"""Compile a command's kernels on first use, divided among the workers.

Otherwise every worker compiles the same kernels, while the main process waits and then compiles its own. Each task
calls a group of kernels on a small input of the usual types, and ends with the kernel that marks the group as cached.
"""

from collections.abc import Callable
from operator import call
from typing import Any, NamedTuple

import numpy as np

from dehusk.core.arrays import pack_bits
from dehusk.kernels import bit_matrix, cart, control_flow, entropy, histogram_cells, json_lists, ngrams, surroundings
from dehusk.kernels.compiling import is_compilation_pending
from dehusk.kernels.tree_margins import sum_leaves
from dehusk.kernels.tree_shapley import compute_tree_shapley, walk_pairs
from dehusk.runtime.isolation import map_isolated
from dehusk.runtime.progress import track_progress
from dehusk.runtime.threads import get_thread_count

_DATA = np.frombuffer(bytes(64), np.uint8)


class _Task(NamedTuple):
    last_kernel: Any
    compile_kernels: Callable[[], None]


def precompile_kernels(feature_set: str | None, *, fits_surrogates: bool = True, workers: int | None = None) -> None:
    """Compile the uncached kernels for contributions, for surrogates, and for files of `feature_set` unless it is None.

    A task that fails is ignored, because its kernels are then compiled where they are called.
    """
    tasks = [_Task(cart.grow_nodes, _compile_tree_growth)] if fits_surrogates else []
    if feature_set is not None and feature_set.startswith("ember"):
        from dehusk.features.ember.parser.resources import walk_resources

        tasks += [_Task(walk_resources, _compile_parser), _Task(json_lists.parse_count_lists, _compile_records)]
    elif feature_set == "packware":
        tasks.append(_Task(ngrams.mark_positions, _compile_sequences))
    if feature_set is not None:
        tasks.append(_Task(control_flow.fingerprint_chunks, _compile_code_analysis))
        tasks.append(_Task(surroundings.find_strings, _compile_surroundings))
        if feature_set.startswith("ember"):
            tasks.append(_Task(histogram_cells.find_ranked_bytes, _compile_cell_search))
    if fits_surrogates:
        tasks += [_Task(cart.score_columns, _compile_matrices), _Task(walk_pairs, _compile_contributions)]
    pending = [task.compile_kernels for task in tasks if is_compilation_pending(task.last_kernel)]
    if len(pending) > 1 and (workers or get_thread_count()) > 1:
        results = map_isolated(call, pending, workers=min(len(pending), workers or get_thread_count()))
        list(track_progress(results, "Compiling, on first use only", len(pending)))


def _compile_tree_growth() -> None:
    bits, keys = np.zeros((2, 1), np.uint64), np.zeros((0, 2), np.uint64)
    cart.grow_tree_nodes(bits, np.arange(2), keys, np.zeros(2, np.uint8), np.ones(2, bool), np.zeros(1), 2, 1)


def _compile_matrices() -> None:
    bits, labels = pack_bits(np.ones((2, 2), bool)), np.zeros(2, np.uint8)
    bit_matrix.gather_transposed_rows(bits, np.arange(2))
    bit_matrix.count_masked_bits(bits, bits)
    no_rows = np.zeros(0, np.int64)
    for numbers in (np.zeros((2, 2), np.float32), np.zeros((2, 2))):
        cart.encode_sort_keys(numbers, no_rows, labels)
        cart.find_leaf_indices(no_rows, np.zeros(0), np.zeros(0, bool), no_rows, bits, numbers, no_rows)
    cart.score_numeric_columns(np.zeros((0, 2), np.uint64), labels, 1)


def _compile_contributions() -> None:
    no_roots, players, inputs = np.zeros(0, np.int64), np.zeros(1, np.int64), np.zeros((1, 1, 2))
    trees = no_roots, np.zeros((0, 4), np.int32), np.zeros(0), np.zeros(0, np.uint32)
    sum_leaves(*trees, inputs, np.zeros((1, 1), np.uint32), 1)
    compute_tree_shapley(*trees, players, inputs)


def _compile_parser() -> None:
    from dehusk.features.ember.parser import exports, imports, relocations, resources, unwinding

    spans = np.zeros((0, 4), np.int64)
    imports.read_imports(_DATA, spans, 0, imports.IMPORT, 4, 0)
    exports.read_exports(_DATA, spans, 0, 0)
    relocations.has_regular_relocations(_DATA, spans, 0, 0, 0)
    unwinding.list_unwind_warnings(_DATA, spans, 0, 0)
    resources.has_regular_resources(_DATA, spans, 0)


def _compile_records() -> None:
    from dehusk.features.ember.extraction.strings import extract_v3_strings
    from dehusk.kernels.hashing import compute_murmur_hashes

    extract_v3_strings(_DATA.tobytes())
    entropy.compute_entropy_windows(_DATA.tobytes()).build_histogram()
    compute_murmur_hashes(_DATA, np.zeros(1, np.int64))
    json_lists.parse_string_lists(_DATA, np.zeros(0, np.int64))
    json_lists.parse_count_lists(_DATA, np.zeros((0, 1)))


def _compile_sequences() -> None:
    table, codes = ngrams.KeyTable(np.zeros(1, np.uint64)), np.zeros(1, np.uint32)
    for symbols in (_DATA, codes):
        ngrams.compute_sequence_keys(symbols, np.zeros(0, np.int64))
        ngrams.scan_windows(symbols, 1, *table.prefilter)
    keys, _, _ = ngrams.scan_strings(_DATA, 0, 1, *table.prefilter)
    ngrams.mark_positions(np.zeros(1, bool), table.find_positions(keys))


def _compile_code_analysis() -> None:
    from dehusk.pe.call_graph import CallGraph
    from dehusk.pe.image import Image
    from dehusk.pe.recurrence import fingerprint_code
    from dehusk.pe.synthetic import build_pe
    from dehusk.pe.synthetic.spec import PeSpec

    image = Image(build_pe(PeSpec()))
    entropy.compute_entropy(image.data)
    graph = CallGraph(image)
    graph.get_function(graph.offsets.item(0))
    fingerprint_code(image)


def _compile_surroundings() -> None:
    surroundings.classify_bytes(_DATA.tobytes(), np.zeros((0, 3), np.int64))
    surroundings.find_enclosing_strings(_DATA.tobytes(), np.zeros(0, np.int64), 1)


def _compile_cell_search() -> None:
    from dehusk.features.ember.locator import index_strings

    index_strings(_DATA.tobytes())
    no_bins, no_cells = np.zeros(0, np.int64), np.zeros((0, 2), np.int64)
    histogram_cells.find_ranked_bytes(_DATA, np.zeros((0, 1), np.int32), no_bins, 1, 0, no_cells, no_cells)
