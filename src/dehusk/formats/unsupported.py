"""Formats that are recognised only to be rejected by name, instead of failing to parse as delimited text."""

from typing import NoReturn

from dehusk.core.errors import InputError
from dehusk.formats.streams import get_inner_suffix
from dehusk.formats.table_format import ReadRequest, TableFormat

DESCRIPTIONS_BY_SUFFIX = {".xls": "a legacy Excel workbook", ".ods": "an OpenDocument workbook", ".json": "JSON"}


def _reject_file(request: ReadRequest) -> NoReturn:
    description = DESCRIPTIONS_BY_SUFFIX[get_inner_suffix(request.path)]
    raise InputError(f"{request.path.name} is {description}, which dehusk does not read. Save it as CSV or Parquet.")


UNSUPPORTED = TableFormat(
    matches=lambda request: get_inner_suffix(request.path) in DESCRIPTIONS_BY_SUFFIX,
    read=_reject_file,
    reserved_suffixes=tuple(DESCRIPTIONS_BY_SUFFIX),
)
