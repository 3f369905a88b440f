"""A result, with the lookups that sections share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from dehusk.core.taxonomy import CATEGORIES
from dehusk.features.descriptions import describe_feature
from dehusk.features.names import parse_feature
from dehusk.report.blocks import Block, Collapsible, Note, collapse_cells
from dehusk.report.table import Category, Column, FeatureName
from dehusk.schema.findings import Finding
from dehusk.schema.result import ResultDocument
from dehusk.schema.runs import Run

CellKey = tuple[str, str, str]  # dataset, model and composition


class ResultView:
    """`result`, indexed by finding and by cell. A cell is the runs of one dataset, model and composition."""

    def __init__(self, result: ResultDocument) -> None:
        self.result = result
        self.summary = result.summary
        self._finding_indices = {
            (finding.dataset, finding.feature): index for index, finding in enumerate(result.findings)
        }
        self._inferred_datasets = {dataset.name for dataset in result.datasets if dataset.packing_inferred}
        self.has_importances = any(run.features for run in result.runs)
        self.has_contributions = any(finding.contribution is not None for finding in result.findings)
        trained_count = sum(bool(run.split.get("train")) for run in result.runs)
        self.is_trained, self.has_several_models = trained_count > 0, trained_count > 1

    def get_finding(self, dataset: str | None, feature: str) -> Finding | None:
        index = self._finding_indices.get((dataset, feature))
        return None if index is None else self.result.findings[index]

    def get_finding_index(self, dataset: str | None, feature: str) -> int | None:
        return self._finding_indices.get((dataset, feature))

    def get_feature_name(self, dataset: str | None, feature: str, label: str | None = None) -> FeatureName:
        """Return the table cell for `feature`, linked to its finding if it has one; else labelled `label`."""
        finding = self.get_finding(dataset, feature)
        if finding is None:
            return FeatureName(feature, label or describe_feature(parse_feature(feature)))
        return FeatureName(feature, finding.label, finding.concept, self._finding_indices[dataset, feature])

    def get_category(self, code: str, dataset: str | None = None) -> Category:
        """Return the category `code`. If `dataset` is None, it is marked as inferred if any dataset's packing is."""
        inferred = bool(self._inferred_datasets) if dataset is None else dataset in self._inferred_datasets
        return Category(code, inferred and len(code) == 2)

    def list_categories(self, codes: Iterable[str], dataset: str | None = None) -> list[Category]:
        """Return the distinct categories in `codes`, in canonical order."""
        present = set(codes)
        return [self.get_category(code, dataset) for code in CATEGORIES if code in present]

    def get_undefined_note(self, field: str) -> Note | None:
        """Return a note with the reason why the Summary's `field` is null, if one is stored."""
        reason = self.summary.undefined.get(field)
        return Note("Not measured", reason) if reason else None

    @cached_property
    def cells(self) -> dict[CellKey, list[Run]]:
        """The runs of each cell."""
        cells = defaultdict(list)
        for run in self.result.runs:
            cells[run.dataset, run.model, run.composition].append(run)
        return dict(cells)

    def format_cell_title(self, key: CellKey) -> str:
        dataset, model, composition = key
        parts = [dataset] * (len(self.result.datasets) > 1) + [model]
        return ", ".join(parts + [f"mix {composition}"] * (composition != "all"))

    def format_cell_slug(self, key: CellKey) -> str:
        """Return a file name fragment for the cell `key`. Its number makes it unique."""
        return f"{list(self.cells).index(key) + 1:02}_{format_slug(self.format_cell_title(key))}"

    def build_cell_columns(self) -> list[Column]:
        """Return the columns of a CellKey. A column that is constant over all cells is not visible."""
        return [
            Column(heading, visible=len({key[index] for key in self.cells}) > 1)
            for index, heading in enumerate(("Dataset", "Model", "Mix"))
        ]

    def group_by_run(self, build_blocks: Callable[[Run], Sequence[Block]], *, open_first: bool = False) -> list[Block]:
        """Return `build_blocks(run)` in a Collapsible for each run, nested in one for each cell."""
        cells = {
            self.format_cell_title(key): [
                Collapsible(
                    f"Run {run.number}" + " (below minimum accuracy)" * run.under_gate,
                    build_blocks(run),
                    open_first and not index,
                )
                for index, run in enumerate(runs)
            ]
            for key, runs in self.cells.items()
        }
        return collapse_cells(cells, open_first=False)


def format_slug(text: str) -> str:
    """Return the last 60 characters of `text`, reduced to lower-case letters, digits and hyphens."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[-60:]
