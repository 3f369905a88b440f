"""Removal of sample content from a result: bytes, strings, text cell values, file names and hashes.

Every string in the result is visited. Its field's entry in `_TEXT_KINDS` or `_KEY_KINDS` says how it is treated, and a
string in a field without an entry is replaced by a placeholder. A new field therefore discloses nothing by default.
"""

import re
from collections import Counter
from enum import Enum, auto
from typing import Any, Literal, get_args, get_origin

from dehusk.core.dataset import Dataset
from dehusk.core.feature import Family, Feature
from dehusk.core.taxonomy import CATEGORIES, Concept, Grade, Verdict
from dehusk.core.text import escape_unprintable, truncate_text
from dehusk.features.descriptions import describe_feature
from dehusk.features.ember.columns import get_ember_column
from dehusk.features.ember.common_names import is_common_name
from dehusk.features.names import parse_feature
from dehusk.features.windows_api import load_api_catalogue
from dehusk.schema.base import Document
from dehusk.schema.causes import FalsePositiveCluster, FeatureCause
from dehusk.schema.findings import Finding, NgramFamily, TokenShare
from dehusk.schema.observations import Observation, SkippedFile
from dehusk.schema.result import ResultDocument
from dehusk.schema.summary import STRUCTURE_CONCEPTS, Measurements

WITHHELD = "(withheld)"
WITHHELD_REASON = "The reason is withheld, as it may quote the files."


class _Kind(Enum):
    PUBLIC = auto()  # written by dehusk, or an option's value: kept
    FEATURE = auto()  # a column name: replaced if it was learnt from samples
    CONDITION = auto()  # "> 6.9" or "= TEXT": the text is replaced
    PROSE = auto()  # a sentence: quotations and anything replaced elsewhere are replaced
    VALUE = auto()  # the default: replaced by a placeholder


def _assign_kinds(**fields_by_kind: str) -> dict[str, _Kind]:
    return {field: _Kind[kind] for kind, fields in fields_by_kind.items() for field in fields.split()}


# By "Model.field", or by field name in any model.
_TEXT_KINDS = _assign_kinds(
    PUBLIC="dataset model composition attribute experiment digest versions method stale stale_at_first Finding.family "
    "chosen static_only intervention first second within alike_datasets mark DatasetStatistics.name "
    "MitigationResult.name",
    FEATURE="feature members removed next_feature idle_verdicts proxy_for WorstSlice.column "
    "Finding.group RunFeature.name FeatureUsage.name",
    CONDITION="condition question",
    PROSE="cost sentence certainty objection advice unsupported alerts undefined reason label label_reading notes "
    "withheld left_out doubt asks what paper ours description choice missing_data shifts not_tried saved settings "
    "details DatasetStatistics.packed DatasetStatistics.group",
)
_KEY_KINDS = _assign_kinds(
    PUBLIC="undefined versions settings split size_curves parts structures detection shifts not_tried saved regions",
    FEATURE="groups own_importances left_out overrides features",
    PROSE="roles",
)
# Text values that dehusk itself produces, and that identify no sample.
_PUBLIC_VALUES = frozenset(
    (*CATEGORIES, *Concept, *Verdict, *Grade, WITHHELD, "", "(none)", "none", "other", "missing", "untested"),
) | {"benign", "malicious", "packed", "unpacked", "yes", "no", "true", "false", "upx", "nsis", "self-signed"}
_PUBLIC_VALUES |= {*STRUCTURE_CONCEPTS, "all", "toolchain", "wrapper", "signed", "month", "(unknown)", "(other)"}
_ROW_LIST_SUFFIXES = ("row-weights.csv", "test-rows.csv", "split.csv", "exclude.txt")  # redacted without row ids
_PLACEHOLDER = re.compile(r"redacted_[a-z]+_\d+")
_NUMBER_OR_DATE = re.compile(r"[-+]?\d{1,4}(?:\.\d+)?|\d{4}-\d\d(?:-\d\d)?")
_QUOTATION = re.compile(r"""(?<!\w)b?(?:'((?:\\.|[^\\\n])*?)'|"([^\n]*?)")(?!\w)""")
# A name such as string_b'two words' (possibly truncated), a CAPE column up to the next separator, or one word.
_COLUMN_NAME = re.compile(
    r"""\b[A-Za-z]+_b?(['"])(?:\\.|.)*?(?:\1(?![\w'"])|\.\.\.(?!.*\1)|$)"""
    r"""|\bcape_\w+:[^,]*|(?<![\w-])\w[^\s,'"]*\w"""
)
_DIGEST_OR_BYTES = re.compile(r"\b[0-9a-fA-F]{32,}\b|(?<=bytes )[0-9a-f]{2}(?: [0-9a-f]{2}){2,}")


def redact_result[R: ResultDocument](result: R) -> R:
    """Return a copy of `result` without sample content. Metrics are unchanged.

    Placeholders are numbered in order of appearance, so they are the same in every output and whenever `result` is
    redacted again. Unlike hashes, they cannot confirm a guess.
    """
    redactor = _Redactor(set(_PLACEHOLDER.findall(result.model_dump_json())))
    for row in result.files:
        redactor.withhold_text(row.file)
    stripped = result.replace_fields(redacted=True, files=(), predictions=None)
    redactor.redact_document(stripped)  # collects the replacements that sentences need
    redactor.compile_replacements()
    return redactor.redact_document(stripped)


def redact_model_files[R: ResultDocument](
    result: R, files: dict[str, bytes], dataset: Dataset
) -> tuple[R, dict[str, bytes]]:
    """Return the redacted `result` and its exported `files` (content by name), without those that name columns.

    A model file needs its real column names and text levels, so it cannot be redacted. It is kept if no input column
    of `dataset` has sample content. Otherwise it is omitted, and `result` gets an alert that says so.
    """
    columns = (dataset.table.columns[index] for index in dataset.inputs)
    if not any(column.categories or _is_learnt_from_samples(column.name) for column in columns):
        return result, files
    kept_files = {name: content for name, content in files.items() if name.endswith(_ROW_LIST_SUFFIXES)}
    if len(kept_files) == len(files):
        return result, files
    alert = "No model was saved, because its columns contain text from samples. Run again without --redact to save it."
    mitigation = result.mitigation and result.mitigation.replace_fields(
        saved={name: text for name, text in result.mitigation.saved.items() if name in kept_files}
    )
    summary = result.summary.replace_fields(alerts=(*result.summary.alerts, alert))
    return result.replace_fields(summary=summary, mitigation=mitigation), kept_files


def _is_learnt_from_samples(name: str) -> bool:
    """Return whether the column `name` contains text or bytes of a sample, and not only a well-known name."""
    return "=" in name or _has_sample_content(parse_feature(name))


def _has_sample_content(feature: Feature) -> bool:
    if get_ember_column(feature.name):
        return False
    match feature.family:
        case Family.IMPORT | Family.DLL:
            return not _is_public_symbol(f"{feature.location}:{feature.token}")
        case Family.SANDBOX:
            return not (feature.token.startswith("cape_signature:") or _is_public_symbol(feature.detail))
        case Family.UNRECOGNISED | Family.BOOKKEEPING:  # a path, a domain or a quoted string in an unknown format
            return bool(re.search(r"""["'\\/:@]|\w\.[A-Za-z]""", feature.name))
    return feature.family in (Family.NGRAM, Family.STRING, Family.EXPORT)


def _is_public_symbol(symbol: str) -> bool:
    """Return whether each part of `symbol`, such as "kernel32.dll:Sleep", is a Windows API or another common name."""
    return all(part in load_api_catalogue() or is_common_name(part) for part in symbol.lower().split(":") if part)


def _is_literal(annotation: Any) -> bool:
    """Return whether the field type `annotation` admits only fixed strings."""
    annotation = getattr(annotation, "__value__", annotation)
    return get_origin(annotation) is Literal or (
        type(None) in (options := get_args(annotation))
        and all(option is type(None) or _is_literal(option) for option in options)
    )


class _Redactor:
    """Assigns placeholders other than `used_placeholders`, and applies them to documents."""

    def __init__(self, used_placeholders: set[str]) -> None:
        self._used_placeholders = used_placeholders
        self._counts: Counter[str] = Counter()
        self._features: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._public_names: set[str] = set()
        self._replacements: dict[str, str] = {}  # every form in which a sentence may contain a replaced string
        self._pattern: re.Pattern[str] | None = None

    def withhold_text(self, text: str, placeholder: str = WITHHELD) -> None:
        """Replace `text` by `placeholder` in sentences."""
        for form in (text, repr(text)[1:-1], escape_unprintable(text), truncate_text(text)):
            if len(form) > 2 and form.lower() not in _PUBLIC_VALUES:
                self._replacements.setdefault(form, placeholder)

    def compile_replacements(self) -> None:
        forms = sorted(self._replacements.keys() - self._public_names, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, forms))})(?!\w)") if forms else None

    def redact_document[D: Document](self, document: D) -> D:
        fields, model = dict(document), type(document)
        fields |= self._remove_sample_fields(document)
        for name, field in model.model_fields.items():
            if not _is_literal(field.annotation):
                qualified_name = f"{model.__name__}.{name}"
                text_kind = _TEXT_KINDS.get(qualified_name) or _TEXT_KINDS.get(name, _Kind.VALUE)
                key_kind = _KEY_KINDS.get(qualified_name) or _KEY_KINDS.get(name, _Kind.VALUE)
                fields[name] = self._redact_field(fields[name], text_kind, key_kind)
        return model.model_validate(fields)

    def _remove_sample_fields(self, document: Document) -> dict[str, Any]:
        """Return replacements for the fields of `document` that are useless with placeholders in them."""
        match document:
            case Observation():
                for text in (*document.strings, *(excerpt.file for excerpt in document.excerpts)):
                    self.withhold_text(text)
                return {"excerpts": (), "strings": {}}
            case SkippedFile():
                self.withhold_text(document.file)
                return {"file": WITHHELD, "reason": WITHHELD}
            case NgramFamily():
                return {"hex": "", "decoded": WITHHELD}
            case Measurements():  # the keys of `slices` are column names, and then cell values
                self._public_names.update(name for name in document.slices if not _is_learnt_from_samples(name))
            case FeatureCause():  # its label can quote tokens that no other field lists
                return {"label": describe_feature(parse_feature(self._redact_feature(document.feature)))}
            case FalsePositiveCluster():
                return {"files": (), "description": WITHHELD}
            case Finding():
                return self._remove_quoted_evidence(document)
            case TokenShare() if document.guessed:
                self._public_names.add(document.token)
        return {}

    def _remove_quoted_evidence(self, finding: Finding) -> dict[str, Any]:
        name = self._redact_feature(finding.feature)
        has_private_tokens = any(not (token.guessed or _is_public_symbol(token.token)) for token in finding.tokens)
        changes: dict[str, Any] = {}
        if name != finding.feature:
            self.withhold_text(finding.label, name)
            changes["label"] = name
        elif has_private_tokens:
            changes["label"] = describe_feature(parse_feature(name))
        if changes or (finding.observation and finding.observation.excerpts):
            # After an override, `reason` is the analyst's and the evidence-based reason is in `overruled`.
            if finding.overruled:
                return changes | {"overruled": finding.overruled.replace_fields(reason=WITHHELD_REASON)}
            return changes | {"reason": WITHHELD_REASON}
        return changes

    def _redact_field(self, value: Any, text_kind: _Kind, key_kind: _Kind) -> Any:
        match value:
            case Enum():
                return value
            case Document():
                return self.redact_document(value)
            case str():
                return self._redact_text(value, text_kind)
            case dict():
                return {
                    self._redact_field(key, key_kind, key_kind): self._redact_field(item, text_kind, key_kind)
                    for key, item in value.items()
                }
            case list() | tuple():
                items = [self._redact_field(item, text_kind, key_kind) for item in value]
                return items if isinstance(value, list) else tuple(items)
        return value

    def _redact_text(self, text: str, kind: _Kind) -> str:
        match kind:
            case _Kind.PUBLIC:
                self._public_names.add(text)
                return text
            case _Kind.FEATURE:
                return self._redact_feature(text)
            case _Kind.CONDITION:
                operator, separator, value = text.partition("= ")
                return text if operator in ("<", ">") or not separator else f"{operator}= {self._redact_value(value)}"
            case _Kind.PROSE:
                return self._redact_prose(text)
        return self._redact_value(text)

    def _redact_feature(self, name: str) -> str:
        if name not in self._features:
            feature = parse_feature(name)
            column, separator, value = name.partition("=")
            if separator and not feature.payload:
                redacted_name = f"{self._redact_feature(column)}={self._redact_value(value)}"
            elif _has_sample_content(feature):
                redacted_name = self._create_placeholder("column" if not feature.is_static else feature.family)
            else:
                redacted_name = name
            self._features[name] = redacted_name
            if redacted_name == name:
                self._public_names.add(name)
            else:
                self.withhold_text(name, redacted_name)
                self.withhold_text(describe_feature(feature), redacted_name)
        return self._features[name]

    def _redact_value(self, value: str) -> str:
        if value not in self._values:
            is_public = (
                value in _PUBLIC_VALUES
                or value.lower() in _PUBLIC_VALUES
                or value in self._public_names
                or _PLACEHOLDER.fullmatch(value)
                or _NUMBER_OR_DATE.fullmatch(value)
                or _is_public_symbol(value)
            )
            self._values[value] = value if is_public else self._create_placeholder("value")
            if not is_public:
                self.withhold_text(value, self._values[value])
        return self._values[value]

    def _redact_prose(self, text: str) -> str:
        def redact_quotation(match: re.Match[str]) -> str:
            content = match[1] or match[2] or ""
            is_public = content in self._public_names or content in _PUBLIC_VALUES or _PLACEHOLDER.fullmatch(content)
            return match[0] if is_public else WITHHELD

        def redact_column_name(match: re.Match[str]) -> str:
            """A sentence can name a column that no other field does."""
            is_candidate = match[0] not in self._public_names and re.search(r"_|\.dll", match[0])
            feature = parse_feature(match[0]) if is_candidate else None
            return WITHHELD if feature and feature.is_static and _has_sample_content(feature) else match[0]

        if self._pattern:
            text = self._pattern.sub(lambda match: self._replacements[match[0]], text)
        text = _COLUMN_NAME.sub(redact_column_name, text)
        return _DIGEST_OR_BYTES.sub(WITHHELD, _QUOTATION.sub(redact_quotation, text))

    def _create_placeholder(self, noun: str) -> str:
        while True:
            self._counts[noun] += 1
            if (placeholder := f"redacted_{noun}_{self._counts[noun]}") not in self._used_placeholders:
                return placeholder
