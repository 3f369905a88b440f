"""`dehusk.extract`: extraction of features from PE files into a dataset."""

import os
from pathlib import Path
from typing import Any

from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.data.loading import extract_samples, load
from dehusk.data.manifest import list_samples
from dehusk.features.registry import DEFAULT_FEATURE_SET, get_feature_set
from dehusk.formats.reading import read_source
from dehusk.formats.writing import check_destination, write_source
from dehusk.runtime.cluster import open_file_mapper
from dehusk.runtime.output import check_replaceable


def extract(
    files: str | os.PathLike[str],
    features: str = DEFAULT_FEATURE_SET,
    *,
    out: str | os.PathLike[str] | None = None,
    vocabulary: Any = None,
    entry_name: str = "original",
    malicious: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Dataset:
    """Extract the feature set `features` from `files`, a directory or a manifest, and return the dataset.

    `out` is a dataset file or, by its suffix, Parquet, CSV or EMBER JSONL. `vocabulary` is a table, or a list of
    column names, whose packware columns are extracted. `entry_name` selects how EMBER v2 hashes the entry section's
    name. `malicious` is the manifest's label value for the malicious class. Files are processed by `workers` local
    processes, or by the Dask cluster at the address `scheduler`.
    """
    feature_set = get_feature_set(features)
    if vocabulary is not None and not feature_set.accepts_vocabulary:
        raise InputError(f"--vocabulary does not apply to --features {features}, whose columns are fixed.")
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}; it must be at least 1.")
    path, output_path = Path(files).expanduser(), None if out is None else Path(out)
    jsonl = output_path if output_path and output_path.suffix.lower() == ".jsonl" else None
    if jsonl and not feature_set.encodes_json_records:
        raise InputError("JSONL is EMBER's format. Choose ember2 or ember3, or another --out.")
    if jsonl:
        check_replaceable(jsonl, lambda _: False)  # a JSONL file does not identify dehusk as its writer
    elif output_path:
        check_destination(output_path)
    samples = list_samples(path, malicious)
    if isinstance(vocabulary, Dataset):
        vocabulary = vocabulary.feature_names
    elif vocabulary is not None and not isinstance(vocabulary, list | tuple):
        vocabulary = [column.name for column in read_source(vocabulary).table.columns]
    with open_file_mapper(scheduler) as mapper:
        source = extract_samples(
            samples, path, features, vocabulary, workers, mapper, entry_name=entry_name, jsonl=jsonl
        )
    if output_path and not jsonl:
        write_source(source, output_path)
    return load(source)
