"""EMBER versions 2 and 3 as a `FeatureSet`. The extractor and locator are imported lazily, because they load numba."""

from collections.abc import Sequence

from dehusk.core.feature import Feature
from dehusk.features.ember.columns import WIDTHS, get_ember_column, get_version_by_width, list_column_names
from dehusk.features.protocols import ExtractionOptions, ExtractionPlan, Extractor, FeatureSet, Locator, ModelInputs


class EmberFeatureSet(FeatureSet):
    """The columns of EMBER `version`. Version 2 also serves version 1, which is a prefix of it."""

    encodes_json_records = True

    def __init__(self, version: int) -> None:
        self.version, self.name = version, f"ember{version}"

    def parse_column_name(self, name: str) -> Feature | None:
        if not name.startswith(("ember_", f"{self.name}_")):
            return None
        return column.feature if (column := get_ember_column(name)) else None

    def match_model_inputs(self, inputs: ModelInputs) -> ExtractionPlan | None:
        """Match named columns by name, and unnamed columns by their count."""
        if inputs.names:
            ember_names = [name for name in inputs.names if get_ember_column(name)]
            version = 2 if any(name.startswith("ember2_") for name in ember_names) else 3
            return ExtractionPlan(self.name) if ember_names and version == self.version else None
        if self.version == 2 and inputs.column_count == WIDTHS[1]:
            return ExtractionPlan(self.name, unused_columns=tuple(list_column_names(2)[WIDTHS[1] :]))
        return ExtractionPlan(self.name) if get_version_by_width(inputs.column_count or 0) == self.version else None

    def create_extractor(self, options: ExtractionOptions) -> Extractor:
        from dehusk.features.ember.extraction.extractor import EmberExtractor

        return EmberExtractor(self.version, options.entry_name)

    def create_locator(self, features: Sequence[Feature], max_hits: int) -> Locator:
        from dehusk.features.ember.locator import EmberLocator

        return EmberLocator(features, max_hits)
