"""The verdict file, in which an analyst overrides the classification of features."""

from collections.abc import Collection, Hashable, Mapping
from pathlib import Path

from pydantic import Field, ValidationError

from dehusk.core.errors import InputError
from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.core.toml_files import read_toml
from dehusk.features.names import parse_feature
from dehusk.schema.base import Document
from dehusk.schema.findings import FeatureClassification, Finding

FORMAT_VERSION = 1


class _VerdictEntry(Document):
    feature: str
    concept: Concept
    reason: str = Field(pattern=r"\S")
    verdict: Verdict | None = None  # determined by the concept; validated if supplied
    bears_on_security: bool | None = None


class _VerdictFile(Document):
    version: int = Field(FORMAT_VERSION, le=FORMAT_VERSION)
    verdict: tuple[_VerdictEntry, ...] = ()


class Overrides:
    """Classifications by feature name. Each applies to all its aliases, so one file serves several tables."""

    def __init__(self, classifications: Mapping[str, FeatureClassification] | None = None) -> None:
        self._by_name = dict(classifications or {})
        self._by_identity = {get_feature_identity(name): override for name, override in self._by_name.items()}

    @classmethod
    def read_file(cls, path: Path | str | None) -> Overrides:
        """Read the verdict file `path`; None gives no overrides. Raises InputError if it is invalid or inconsistent."""
        if path is None:
            return cls()
        path = Path(path)
        try:
            entries = _VerdictFile.model_validate(read_toml(path)).verdict
        except ValidationError as error:
            first_error = error.errors()[0]
            location = " ".join(str(step + 1 if isinstance(step, int) else step) for step in first_error["loc"])
            raise InputError(f"{path.name}, {location}: {first_error['msg']}.") from None
        classifications: dict[str, FeatureClassification] = {}
        for entry in entries:
            if entry.verdict not in (None, entry.concept.verdict):
                raise InputError(
                    f"{path.name}: the concept {entry.concept} is {entry.concept.verdict}, not {entry.verdict}."
                )
            override = FeatureClassification.from_concept(
                entry.concept, Grade.ANALYST, entry.reason, entry.bears_on_security
            )
            if classifications.setdefault(entry.feature, override).concept != entry.concept:
                raise InputError(f"{path.name} gives two concepts for {entry.feature!r}. Remove one.")
        return cls(classifications)

    def get_classifications(self) -> dict[str, FeatureClassification]:
        """Return every override, keyed by the feature name in the verdict file."""
        return dict(self._by_name)

    def get_classification(self, name: str) -> FeatureClassification | None:
        """Return the override for the feature `name` or one of its aliases, if any."""
        if not self._by_name:
            return None
        return self._by_name.get(name) or self._by_identity.get(get_feature_identity(name))

    def find_unused_entries(self, names: Collection[str]) -> tuple[str, ...]:
        """Return the feature names of the overrides that apply to none of the features `names`."""
        unmatched_names = [name for name in self._by_name if name not in names]
        identities = set(map(get_feature_identity, names)) if unmatched_names else set()
        return tuple(name for name in unmatched_names if get_feature_identity(name) not in identities)

    def apply_to_finding(self, finding: Finding) -> Finding:
        """Return `finding` with its override applied. An override from an earlier verdict file is reverted first."""
        original = finding.overruled or FeatureClassification(
            **{name: getattr(finding, name) for name in FeatureClassification.model_fields}
        )
        override = self.get_classification(finding.feature)
        return finding.replace_fields(**dict(override or original), overruled=original if override else None)


def get_feature_identity(name: str) -> Hashable:
    """Return a key that is equal for all aliases of the feature `name`."""
    feature = parse_feature(name)
    return (feature.family, feature.payload, feature.mnemonics) if feature.payload or feature.mnemonics else name
