"""Derive per-row metadata from EMBER vectors, as bookkeeping columns and report notes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.dataset import UNKNOWN
from dehusk.features.ember.columns import WIDTHS, get_column_indices, get_hash_blocks
from dehusk.features.ember.hashing import BlockKind, format_hashing_note
from dehusk.features.ember.packing import infer_packing_from_vectors, infer_signing_from_vectors, is_unscaled
from dehusk.runtime.threads import map_in_threads

SCAN_BATCH_BYTES = 8 << 20
MIN_UNSCALED_FRACTION = 0.95  # of the non-zero rows; below this, a note warns that the vectors are scaled


class VectorMetadata(NamedTuple):
    """Properties of EMBER vectors. Every field has shape (rows,)."""

    packed: Array  # 1, 0 or UNKNOWN
    signed: Array  # 1, 0 or UNKNOWN
    is_unscaled: Array  # the byte histogram sums to 1
    is_all_zero: Array
    is_non_pe: Array
    has_single_entry_token: Array  # the entry section's name was hashed as one token

    def truncate_rows(self, row_count: int) -> VectorMetadata:
        """Return the metadata of the first `row_count` rows."""
        return VectorMetadata(*(values[:row_count] for values in self))

    def build_columns(self) -> dict[str, pa.Array]:
        """Return the columns of `build_inferred_columns` that have at least one value."""
        columns = build_inferred_columns(self.packed, self.signed)
        return {name: values for name, values in columns.items() if values.null_count < len(values)}

    def iter_notes(self, version: int) -> Iterator[str]:
        """Yield notes on scaling and on how the entry section's name was hashed, for EMBER `version`."""
        is_nonzero = ~self.is_all_zero
        if self.is_unscaled.sum() < MIN_UNSCALED_FRACTION * is_nonzero.sum():
            yield (
                f"In {(is_nonzero & ~self.is_unscaled).sum():,} rows the byte histogram does not sum to 1, so they are "
                "scaled or not EMBER vectors at all. If the columns are something else, their names here are wrong."
            )
        is_parsed = self.signed != UNKNOWN
        if version < 3 and is_parsed.any():
            yield format_hashing_note("patched" if self.has_single_entry_token[is_parsed].mean() > 0.5 else "original")


def scan_vectors(read_rows: Callable[[slice], Array], row_count: int, version: int) -> VectorMetadata:
    """Compute the metadata of `row_count` vectors of EMBER `version` in one multithreaded pass.

    `read_rows` returns the (rows, columns) vectors for a slice of row indices.
    """

    def scan_batch(rows: slice) -> VectorMetadata:
        values = read_rows(rows)
        with np.errstate(invalid="ignore", over="ignore"):
            unscaled = is_unscaled(values, version)
            entry_tokens = np.abs(values[:, get_hash_blocks(version)[BlockKind.ENTRY_NAME].columns]).sum(axis=1)
            packed, signed = infer_packing_from_vectors(values, version), infer_signing_from_vectors(values, version)
        is_all_zero = np.zeros(len(values), bool) if unscaled.all() else np.count_nonzero(values, axis=1) == 0
        is_non_pe = unscaled & _find_non_pe_rows(values, version)
        return VectorMetadata(packed, signed, unscaled, is_all_zero, is_non_pe, entry_tokens == 1)

    batches = map_in_threads(scan_batch, split_into_batches(row_count, 4 * WIDTHS[version], SCAN_BATCH_BYTES))
    return VectorMetadata(*map(np.concatenate, zip(*batches, strict=True)))


def build_inferred_columns(packed: Array, signed: Array) -> dict[str, pa.Array]:
    """Return the columns `packed`, `packed_source` and `attribute_signed` for (rows,) values of 1, 0 or UNKNOWN."""
    packed_source = pa.array(["inferred"]).take(pa.array(np.zeros(len(packed), np.int8), mask=packed == UNKNOWN))
    return {"packed": mask_unknown(packed), "packed_source": packed_source, "attribute_signed": mask_unknown(signed)}


def mask_unknown(values: Array) -> pa.Array:
    """Return the (rows,) `values` as an Arrow array in which UNKNOWN is null."""
    return pa.array(values, mask=values == UNKNOWN)


def format_packing_note(packed: Array, row_kind: str) -> str:
    """Return the note that counts the (rows,) inferred `packed` values. `row_kind` is "record" or "vector"."""
    unknown_count, unpacked_count, packed_count = np.bincount(packed + 1, minlength=3)
    return (
        f"EMBER has no packing label, so packing was inferred from each {row_kind}, without the class label: "
        f"{packed_count:,} rows packed, {unpacked_count:,} not, and {unknown_count:,} unknown, where the indicators "
        "conflict or are missing."
    )


def iter_unlabelled_notes(labels: Array) -> Iterator[str]:
    """Yield a note if any of the (rows,) `labels` is UNKNOWN."""
    if unlabelled_count := (labels == UNKNOWN).sum():
        yield f"{unlabelled_count:,} of the {len(labels):,} rows have no label. They can be scored, but not trained on."


def _find_non_pe_rows(values: Array, version: int) -> Array:
    """Return a (rows,) mask of the vectors of other file types, which only version 3 has."""
    if version < 3:
        return np.zeros(len(values), bool)
    indices = get_column_indices(version)
    first_byte, second_byte = values[:, indices["general_start_byte_0"]], values[:, indices["general_start_byte_1"]]
    has_mz_signature = (first_byte == ord("M")) & (second_byte == ord("Z"))
    is_non_pe = (values[:, indices["general_is_pe"]] == 0) & ~has_mz_signature
    is_non_pe[is_non_pe] = ~values[is_non_pe, indices["header_timestamp"] :].any(axis=1)
    return is_non_pe
