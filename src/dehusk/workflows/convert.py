"""`dehusk.convert`: conversion of a table to another file format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dehusk.core.dataset import Dataset, Source
from dehusk.data.loading import load
from dehusk.features.protocols import EntryName
from dehusk.formats.reading import read_source
from dehusk.formats.writing import can_store_roles, check_destination, write_source


def convert(data: Any, out: str | os.PathLike[str], *, entry_name: EntryName = "original", **roles: Any) -> Source:
    """Write every column of `data` to `out` as a dataset file or, by its suffix, as Parquet, CSV or TSV.

    `data`, `entry_name` and `roles` are as for `load`. Only a dataset file stores `roles`. Return the written table.
    """
    path = Path(out).expanduser()
    check_destination(path)
    if roles or isinstance(data, Dataset):
        dataset = load(data, entry_name=entry_name, **roles)
        source = replace(dataset.source, roles=dataset.roles)
    else:
        source = read_source(data, entry_name=entry_name)
    write_source(source, path)
    unstored_roles = [role for role, value in roles.items() if role in ("drop", "keep") or np.isscalar(value)]
    if unstored_roles and not can_store_roles(path):
        note = (
            f"{path.name} contains every column unchanged. Only a dataset file stores --{', --'.join(unstored_roles)}."
        )
        return replace(source, notes=(*source.notes, note))
    return source
