"""Extraction of one row of a packware table from one file."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dehusk.core.arrays import Array
from dehusk.features.names import parse_feature
from dehusk.features.packware.fields import EXPORT_COUNT, extract_field_values, get_field_default
from dehusk.features.packware.locator import PresenceLocator, is_locatable
from dehusk.features.protocols import EncodedRow, Extractor, FieldValue
from dehusk.pe.image import Image

TEXT = "text"
_DTYPES = {bool: "?", int: "<i8", float: "<f8", str: TEXT}


class PackwareExtractor(Extractor):
    """Extracts the columns of `vocabulary`, in order. Names that cannot be extracted go to `rejected_names`."""

    def __init__(self, vocabulary: Iterable[str], notes: tuple[str, ...] = ()) -> None:
        self.names: list[str] = []
        self.rejected_names: list[str] = []
        self.notes = notes
        self._fields: dict[str, dict[str, FieldValue]] = defaultdict(dict)  # by dtype, then name: the default value
        features = []
        for name in dict.fromkeys(vocabulary):
            if (default := get_field_default(name)) is not None:
                self._fields["<u8" if name == "header_ImageBase" else _DTYPES[type(default)]][name] = default
            elif is_locatable(feature := parse_feature(name)):
                features.append(feature)
            else:
                self.rejected_names.append(name)
                continue
            self.names.append(name)
        self.cache_key = "packware " + hashlib.sha256(json.dumps(self.names).encode()).hexdigest()
        self._counts_exports = EXPORT_COUNT in self.names
        self._presence_names = [feature.name for feature in features]
        self._locator = PresenceLocator(features)
        self._text_defaults = self._fields.pop(TEXT, {})
        numbers = [(dtype, dtype, (len(fields),)) for dtype, fields in self._fields.items()]
        self._record_dtype = np.dtype([("flags", "u1", ((len(features) + 7) // 8,)), *numbers])

    def extract_row(self, image: Image) -> EncodedRow:
        get_value = extract_field_values(image, count_exports=self._counts_exports).get
        numbers = [list(map(get_value, fields, fields.values(), strict=True)) for fields in self._fields.values()]
        record = np.array((np.packbits(self._locator.compute_presence(image)), *numbers), self._record_dtype)
        return EncodedRow(
            record.tobytes(), [str(get_value(name, default)) for name, default in self._text_defaults.items()]
        )

    def decode_columns(self, rows: Sequence[EncodedRow]) -> Iterator[tuple[list[str], Array]]:
        records = np.ndarray(len(rows), self._record_dtype, b"".join(row.numbers for row in rows))
        yield self._presence_names, np.unpackbits(records["flags"], axis=1, count=len(self._presence_names)).view(bool)
        for dtype, fields in self._fields.items():
            yield list(fields), records[dtype]
        yield list(self._text_defaults), np.array([row.texts for row in rows], object)
