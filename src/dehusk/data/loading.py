"""Loading of a dataset from a table, or from files whose features are extracted first."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dehusk.core.dataset import Dataset, Roles, Source
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.core.table import Table
from dehusk.data.assembly import assemble_dataset
from dehusk.data.manifest import add_date_columns, add_score_column, describe_sample_labels, is_manifest, list_samples
from dehusk.features.protocols import EntryName
from dehusk.formats.reading import is_table_directory, read_source
from dehusk.runtime.isolation import Mapper, map_isolated

ROLE_OPTIONS = ("label", "packed", "group", "malicious", "drop", "keep", "feature_names")


class LoadOptions(Protocol):
    """The workflow settings that `open_dataset` reads."""

    @property
    def features(self) -> str | None: ...
    @property
    def entry_name(self) -> EntryName: ...
    @property
    def workers(self) -> int | None: ...
    @property
    def cape(self) -> Sequence[Path]: ...
    @property
    def capa(self) -> Sequence[Path]: ...


@dataclass(frozen=True)
class LoadedDataset:
    """A dataset and, if available, the files that its rows describe."""

    dataset: Dataset
    samples: Sequence[Sample] | None
    extracted: bool = False  # the table was extracted from `samples`, not supplied


def load(
    data: Any,
    *,
    label: Any = None,
    packed: Any = None,
    group: Any = None,
    malicious: str | int | None = None,
    drop: Sequence[str] | str = (),
    keep: Sequence[str] | str = (),
    feature_names: Sequence[str] | None = None,
    entry_name: EntryName = "original",
) -> Dataset:
    """Read a table, find its label, packed and group columns, and exclude the columns that leak.

    `data` is a path, a DataFrame, an Arrow table, an array, a sparse matrix or a Dataset. Each of `label`, `packed`
    and `group` is a column's name, or one value per row. `malicious` is the label value of the malicious class.
    `drop` names columns to exclude from the inputs, and `keep` columns to include despite leak detection.
    `feature_names` names the columns of an array or sparse matrix.
    `entry_name` selects how EMBER records of versions 1 and 2 hash the entry section's name.
    """
    supplied = {"label": label, "packed": packed, "group": group}
    extra_columns = {
        role: _flatten_column(values)
        for role, values in supplied.items()
        if values is not None and not np.isscalar(values)
    }
    label, packed, group = (
        role if role in extra_columns else _convert_to_text(name) for role, name in supplied.items()
    )
    roles = Roles(label, _convert_to_text(malicious), packed, group, _normalise_names(drop), _normalise_names(keep))
    if isinstance(data, Dataset):
        if roles == Roles():
            return data
        data = replace(data.source, roles=data.roles)
    return assemble_dataset(read_source(data, feature_names, extra_columns, entry_name=entry_name), roles)


def _flatten_column(values: Any) -> Any:
    return np.asarray(values).ravel() if np.ndim(values) == 2 and np.shape(values)[1] == 1 else values


def _convert_to_text(value: object) -> str | None:
    return None if value is None else str(value)


def _normalise_names(names: Sequence[str] | str) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def pop_role_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the ROLE_OPTIONS from `options`, and return those that are not None, as keywords for `load`."""
    return {name: value for name in ROLE_OPTIONS if (value := options.pop(name, None)) is not None}


def is_sample_listing(data: Any) -> bool:
    """Return whether `data` is the path of a directory of samples or of a manifest, rather than a table."""
    if not isinstance(data, str | os.PathLike):
        return False
    path = Path(data).expanduser()
    return not is_table_directory(path) if path.is_dir() else is_manifest(path)


def open_dataset(
    data: Any,
    roles: dict[str, Any],
    settings: LoadOptions,
    *,
    files: Path | None = None,
    vocabulary: Sequence[str] | None = None,
    scores: str | None = None,
    mapper: Mapper = map_isolated,
) -> LoadedDataset:
    """Load `data`, extracting features first if it lists files, and join any CAPE and capa reports.

    `roles` are keywords for `load`; those that name manifest columns are removed from it. `files` is a directory or
    manifest of the samples that a table describes. `vocabulary` and `mapper` are passed to `extract_samples`.
    `scores` names a manifest column to add to the extracted table.
    """
    malicious = roles.get("malicious")
    samples = list_samples(files, None if malicious is None else str(malicious)) if files else None
    if extracted := is_sample_listing(data):
        path = Path(data).expanduser()
        manifest_roles = {
            role: str(roles.pop(role)) for role in ("label", "packed", "group", "malicious") if role in roles
        }
        samples = list_samples(path, **manifest_roles)
        data = extract_samples(
            samples, path, settings.features, vocabulary, settings.workers, mapper, entry_name=settings.entry_name
        )
        samples = attach_digests(samples, data.table)
        data = replace(add_date_columns(data, samples), label_reading=describe_sample_labels(samples))
        data = add_score_column(data, path, scores) if scores else data
    elif settings.features:
        raise InputError("--features selects what to extract from files, but the data are already a table.")
    dataset = load(data, entry_name=settings.entry_name, **roles)
    if settings.cape or settings.capa:
        from dehusk.data.dynamic_features import join_dynamic_features

        source = replace(dataset.source, roles=dataset.roles)
        dataset = load(join_dynamic_features(source, cape=settings.cape, capa=settings.capa))
    return LoadedDataset(dataset, samples, extracted)


def attach_digests(samples: Sequence[Sample], table: Table) -> list[Sample]:
    """Return `samples` with the SHA-256 of each that has a row in `table`, which was extracted from them."""
    (names, name_codes), (digests, digest_codes) = (
        table.factorize_column(table.column_index[column]) for column in ("path", "sha256")
    )
    digests_by_name = {names[name]: digests[digest] for name, digest in zip(name_codes, digest_codes, strict=True)}
    return [replace(sample, sha256=digests_by_name.get(sample.name)) for sample in samples]


def extract_samples(
    samples: Sequence[Sample],
    listing: Path,
    features: str | None,
    vocabulary: Sequence[str] | None,
    workers: int | None,
    mapper: Mapper = map_isolated,
    **options: Any,
) -> Source:
    """Extract the feature set `features` from `samples` into a table named after `listing`.

    `listing` is the samples' directory or manifest. The other arguments and `options` are those of `extract_table`.
    """
    from dehusk.data.extraction.pipeline import extract_table

    # Nearly all manifests are called manifest.csv, so their directory has the more informative name.
    name = (listing.resolve().parent if listing.stem.lower() == "manifest" else listing.resolve()).name
    return extract_table(samples, features, name=name, vocabulary=vocabulary, workers=workers, mapper=mapper, **options)
