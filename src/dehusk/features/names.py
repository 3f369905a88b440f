"""Parsing of a column name into its family and the bytes, mnemonics, API or field that it denotes."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dehusk.core.feature import CASE_FOLDED, Family, Feature
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.features.fields import parse_field
from dehusk.features.function_names import detect_traced_calls, parse_function_name
from dehusk.features.mnemonics import parse_mnemonics
from dehusk.features.registry import FEATURE_SETS
from dehusk.features.report_columns import parse_report_column
from dehusk.features.sandbox_events import (
    create_call_event,
    parse_category_total,
    parse_prefixed_event,
    parse_worded_event,
)

MIN_FAMILY_COLUMNS = 5  # unambiguous columns of a family, from which a table's ambiguous names belong to it too
MIN_BYTE_COLUMNS = 200  # of the 256 names 00 to ff

_LABELLED_STRING = re.compile(r"str(?:ings?)?:(?:\d+;(?=.))?(.+)", re.IGNORECASE | re.DOTALL)
_LABELLED_EXPORT = re.compile(r"exports?(?:[_.]\d+)?(?:[=:]|[_.](?=.*=))(.+)")
_LIBRARY_LABEL = re.compile(r"^(?:(?:imports?|imported|has|uses|dlls?)[_.:=] ?)+(?!dll$)")
_NUMBERED = re.compile(r"(?:[fvxc]|col(?:umn)?|feat(?:ure)?|var)?_?\d+", re.IGNORECASE)  # skips every slower parser
_BYTE_VALUE = re.compile(r"(?:0x)?([0-9a-f]{2})")


class TableContext(NamedTuple):
    """What a table's columns imply about its ambiguous names. The default describes a name on its own."""

    has_functions: bool = False
    traces_calls: bool | None = None  # whether its functions were traced in a sandbox or imported; None if unclear
    has_mnemonics: bool = False
    has_byte_values: bool = False


NO_CONTEXT = TableContext()


def parse_feature(name: str, context: TableContext = NO_CONTEXT) -> Feature:
    """Parse the column `name`, which is never evaluated. An unknown name gives `Family.UNRECOGNISED`.

    The registered feature sets take precedence over the aliases that public tables and other tools use. `context`,
    from `infer_table_context`, resolves names such as `add`, `time` and `NtClose` that have several readings.
    """
    return _parse_unambiguous(name) or _parse_in_context(name, context) or Feature(name, Family.UNRECOGNISED)


def parse_features(names: Sequence[str]) -> list[Feature]:
    """Parse `names` as the columns of one table."""
    parsed = {name: _parse_unambiguous(name) for name in names}
    context = _infer_context(parsed)
    return [parsed[name] or _parse_in_context(name, context) or Feature(name, Family.UNRECOGNISED) for name in names]


def infer_table_context(names: Iterable[str]) -> TableContext:
    """Return the context of a table whose columns are `names`."""
    return _infer_context({name: _parse_unambiguous(name) for name in names})


def _infer_context(parsed: dict[str, Feature | None]) -> TableContext:
    unparsed = [name for name, feature in parsed.items() if feature is None]
    worded = [name for name in unparsed if not _NUMBERED.fullmatch(name)]
    functions = [function for function in map(parse_function_name, worded) if function and function.function]
    # Columns that dehusk joins from CAPE reports say nothing about the table's other columns.
    events = (name for name, feature in parsed.items() if feature and feature.family is Family.SANDBOX)
    has_sandbox_events = any(parse_report_column(name) is None for name in events)
    has_static_fields = any(feature and feature.family is Family.HEADER for feature in parsed.values())
    return TableContext(
        has_functions=len(functions) >= MIN_FAMILY_COLUMNS,
        traces_calls=detect_traced_calls(functions, has_sandbox_events and not has_static_fields),
        has_mnemonics=sum(bool(parse_mnemonics(name)) for name in worded) >= MIN_FAMILY_COLUMNS,
        has_byte_values=sum(bool(_BYTE_VALUE.fullmatch(name.lower())) for name in unparsed) >= MIN_BYTE_COLUMNS,
    )


def _parse_unambiguous(name: str) -> Feature | None:
    for feature_set in FEATURE_SETS:
        if feature := feature_set.parse_column_name(name):
            return feature
    if _NUMBERED.fullmatch(name):
        return None
    lowered = name.strip().lower()
    if lowered.startswith("cap") and (feature := parse_report_column(name)):
        return feature
    if ":" in name:
        if match := _LABELLED_STRING.fullmatch(name.lstrip()):
            detail = CASE_FOLDED if match[1].islower() else ""
            return Feature(name, Family.STRING, match[1].encode(errors="replace"), detail=detail)
        if feature := parse_prefixed_event(name):
            return feature
    if lowered.endswith(".dll") and not lowered.startswith("attribute_"):
        return parse_worded_event(name) or Feature(name, Family.DLL, token=_LIBRARY_LABEL.sub("", lowered))
    if feature := parse_field(name):
        return feature
    if kind := get_bookkeeping_kind(name):
        return Feature(name, Family.BOOKKEEPING, token=kind)
    if match := _LABELLED_EXPORT.fullmatch(lowered):
        return Feature(name, Family.EXPORT, token=match[1])
    return None if parse_function_name(name) else parse_worded_event(name)


def _parse_in_context(name: str, context: TableContext) -> Feature | None:
    if context.has_byte_values and (match := _BYTE_VALUE.fullmatch(name.lower())):
        return Feature(name, Family.HISTOGRAM, token="byte_frequency", detail=f"0x{match[1]}")
    if _NUMBERED.fullmatch(name):
        return None
    if context.has_mnemonics and (mnemonics := parse_mnemonics(name, allow_ambiguous=True)):
        return Feature(name, Family.OPCODE, mnemonics=mnemonics)
    if function := parse_function_name(name, allow_ambiguous=context.has_functions):
        if not function.function:
            return Feature(name, Family.DLL, token=function.library)
        decisions = function.is_traced, context.traces_calls, function.prefers_trace
        if next(decision for decision in decisions if decision is not None):
            return create_call_event(name, function.function)
        return Feature(name, Family.IMPORT, token=function.function, location=function.library)
    if context.traces_calls and (feature := parse_category_total(name)):
        return feature
    mnemonics = parse_mnemonics(name)
    return Feature(name, Family.OPCODE, mnemonics=mnemonics) if mnemonics else None
