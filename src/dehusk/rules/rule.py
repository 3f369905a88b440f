"""The schema of a rule file, and its reader."""

import re
from importlib.resources.abc import Traversable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, field_validator, model_validator

from dehusk.core.errors import InputError
from dehusk.core.feature import Family
from dehusk.core.taxonomy import Concept
from dehusk.core.toml_files import read_toml
from dehusk.features.windows_api import load_api_groups
from dehusk.rules.detectors import DETECTORS

INDEX_KEY_LENGTH = 4  # characters in a key of the index over `contains` and `fragments`
_IndexedLiteral = Annotated[str, StringConstraints(min_length=INDEX_KEY_LENGTH)]


class Rule(BaseModel):
    """A rule matches a feature of its families when any one of its matchers does. See docs/rules.md."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str
    families: tuple[Family, ...] = Field(min_length=1)
    encoding: Literal["any", "bytes", "utf16"] = "any"
    shares: dict[Concept, Annotated[float, Field(gt=0, le=1)]]
    reason: str = Field(min_length=1)
    security: bool | None = None

    equals: tuple[str, ...] = ()
    api_groups: tuple[str, ...] = ()
    contains: tuple[_IndexedLiteral, ...] = ()
    fragments: tuple[_IndexedLiteral, ...] = ()
    hex_fragments: tuple[bytes, ...] = ()
    pattern: re.Pattern[str] | None = None
    symbol_pattern: re.Pattern[str] | None = None
    detector: str | None = None

    match: tuple[str, ...] = Field(min_length=1)
    no_match: tuple[str, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _convert_concept_to_shares(cls, fields: object) -> object:
        if isinstance(fields, dict) and isinstance(fields.get("concept"), str) and "shares" not in fields:
            fields = dict(fields)
            fields["shares"] = {fields.pop("concept"): 1.0}
        return fields

    @field_validator("hex_fragments", mode="before")
    @classmethod
    def _parse_hex_fragments(cls, fragments: object) -> object:
        return [bytes.fromhex(str(fragment)) for fragment in fragments] if isinstance(fragments, list) else fragments

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if abs(sum(self.shares.values()) - 1) > 1e-9:
            raise ValueError(f"shares sum to {sum(self.shares.values()):g}, not 1")
        if unknown_groups := set(self.api_groups) - set(load_api_groups()):
            known_groups = ", ".join(load_api_groups())
            raise ValueError(f"no API group is named {min(unknown_groups)!r}; expected one of {known_groups}")
        if self.detector is not None and self.detector not in DETECTORS:
            raise ValueError(f"no detector is named {self.detector!r}; expected one of {', '.join(DETECTORS)}")
        if any(len(fragment) < INDEX_KEY_LENGTH for fragment in self.hex_fragments):
            raise ValueError(f"every entry of hex_fragments must have at least {INDEX_KEY_LENGTH} bytes")
        return self


class _RuleFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rule: list[Rule] = Field(min_length=1)


def read_rules(path: Traversable) -> list[Rule]:
    """Return the rules in the TOML file `path`, in order. Raises InputError for its first schema violation."""
    try:
        return _RuleFile.model_validate(read_toml(path)).rule
    except ValidationError as error:
        first_error = error.errors()[0]
        location = " ".join(str(step + 1 if isinstance(step, int) else step) for step in first_error["loc"])
        raise InputError(f"{path.name}, {location}: {first_error['msg']}. docs/rules.md gives the format.") from error
