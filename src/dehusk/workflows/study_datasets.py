"""Open a study's datasets, verify their digests, and assign each a unique name."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.data.loading import ROLE_OPTIONS, is_sample_listing, load, open_dataset
from dehusk.data.roles import RoleFinder, resolve_column_name
from dehusk.evaluation.dataset_statistics import compute_dataset_digest
from dehusk.experiments.engine import StudyDataset
from dehusk.experiments.settings import PACKED, DataEntry, StudySettings
from dehusk.runtime.isolation import Mapper
from dehusk.workflows.study_config import StudyConfig

PAPER_LEAK_COLUMN = "similarity"  # an input in the paper, so --paper keeps it


class _OpenedSource(NamedTuple):
    dataset: Dataset
    samples: Sequence[Sample] | None
    digest: str
    options: dict[str, Any]  # the DataEntry fields other than `name` and `digest`


def open_study_datasets(
    data: Any, roles: dict[str, Any], config: StudyConfig, settings: StudySettings, mapper: Mapper
) -> list[StudyDataset]:
    """Open `data`, which is one source, a list of them, or None for the paths in `config`.

    Sources in `data` replace the paths of the entries of `config`, in order. `roles` are options of `load` that apply
    to every dataset, and `mapper` distributes feature extraction.
    """
    supplied = [] if data is None else list(data) if isinstance(data, list | tuple) else [data]
    if supplied and config.data and len(supplied) != len(config.data):
        raise InputError(f"{config.file_name} describes {len(config.data)} datasets, and {len(supplied)} are supplied.")
    entries = list(config.data) or [DataEntry()] * len(supplied)
    sources = supplied or [entry.path for entry in entries]
    if not sources or any(source is None for source in sources):
        raise InputError("A study needs data. Pass a table or files, or a path under each [[data]] of its --config.")
    if settings.features and not any(map(is_sample_listing, sources)):
        raise InputError("--features applies to extraction from files, and the data are already tables.")
    opened_sources: list[_OpenedSource] = []
    for number, (source, entry) in enumerate(zip(sources, entries, strict=True), 1):
        opened = _open_source(source, entry, roles, settings, mapper)
        name = opened.dataset.source.name
        if entry.digest not in (None, opened.digest):
            raise InputError(
                f"{name} does not match the digest in {config.file_name}: its values or roles differ. "
                f"Pass the original data, or remove data[{number}].digest to use these."
            )
        if any(earlier.digest == opened.digest for earlier in opened_sources):
            raise InputError(f"{name} contains the same data as an earlier dataset. Pass each dataset once.")
        opened_sources.append(opened)
    names = _make_names_unique(
        [entry.name or opened.dataset.source.name for entry, opened in zip(entries, opened_sources, strict=True)]
    )
    return [
        StudyDataset(
            replace(opened.dataset, source=replace(opened.dataset.source, name=name)),
            opened.samples,
            DataEntry(name=name, digest=opened.digest, **opened.options),
        )
        for opened, name in zip(opened_sources, names, strict=True)
    ]


def _open_source(
    source: Any, entry: DataEntry, roles: dict[str, Any], settings: StudySettings, mapper: Mapper
) -> _OpenedSource:
    roles = roles | {role: value for role, value in entry if role in ROLE_OPTIONS and value is not None}
    features = entry.features or (settings.features if is_sample_listing(source) else None)
    files = settings.files or entry.files
    source_settings = settings.replace_fields(features=features)
    loaded = open_dataset(source, dict(roles), source_settings, files=files, mapper=mapper)
    dataset = loaded.dataset
    if isinstance(source, Dataset):
        roles = asdict(dataset.roles)
    if settings.paper and PAPER_LEAK_COLUMN in dataset.left_out and PAPER_LEAK_COLUMN not in dataset.roles.drop:
        dataset = load(dataset, keep=PAPER_LEAK_COLUMN)
    path = Path(source).expanduser().resolve() if isinstance(source, str | os.PathLike) else None
    options = {role: value for role, value in roles.items() if _is_recordable(role, value)}
    options |= {"path": path, "features": features, "files": files}
    digest = compute_dataset_digest(dataset)
    return _OpenedSource(_add_sweep_attributes(dataset, settings.sweep), loaded.samples, digest, options)


def _is_recordable(role: str, value: Any) -> bool:
    """Return whether a DataEntry can store `value`. An array with one value per row is covered by the digest only."""
    if role not in DataEntry.model_fields:
        return False
    return isinstance(value, str) or (role in ("drop", "keep", "malicious") and value is not None)


def _add_sweep_attributes(dataset: Dataset, sweep: Sequence[str]) -> Dataset:
    """Return `dataset` with an attribute for each name in `sweep`, read from the boolean column of that name."""
    attributes = dict(dataset.attributes)
    for name in sweep:
        if name == PACKED or name in attributes:
            continue
        column = resolve_column_name(list(dataset.table.column_index), name, f"For {dataset.source.name}, --sweep")
        attribute = RoleFinder(dataset.table, (), dataset.roles).read_attribute(column)
        if attribute is None or column == dataset.roles.label:
            reason = "has other values than yes and no, or 1 and 0" if attribute is None else "is the label"
            raise InputError(f"--sweep names {name!r}, and that column of {dataset.source.name} {reason}.")
        attributes[name] = attribute
    return replace(dataset, attributes=attributes)


def _make_names_unique(names: Sequence[str]) -> list[str]:
    """Append its 1-based position to each repeated name, because runs and findings are keyed by dataset name."""
    numbered = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    if len(set(numbered)) < len(numbered):
        duplicate = Counter(numbered).most_common(1)[0][0]
        raise InputError(f"Two datasets are named {duplicate!r}. Set `name` under [[data]].")
    return numbered
