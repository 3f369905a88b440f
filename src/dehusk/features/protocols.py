"""The `FeatureSet` interface, and the extractor and locator that a feature set creates.

Subclass a Protocol explicitly to inherit the defaults of its optional members.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from dehusk.core.feature import Feature
from dehusk.core.sample import Sample

if TYPE_CHECKING:  # parsing a column name must not load the PE parser
    from dehusk.core.arrays import Array
    from dehusk.core.dataset import BucketTokens
    from dehusk.pe.image import Image
    from dehusk.runtime.isolation import Mapper

EntryName = Literal["original", "patched"]  # how EMBER versions 1 and 2 hash the entry section's name
FieldValue = int | float | bool | str
ByteRange = tuple[int, int]  # file offset and length


class ModelInputs(NamedTuple):
    """The input columns of a model, or of a table that has no recorded feature set."""

    model_name: str  # for messages
    names: Sequence[str]  # empty if the columns are unnamed
    column_count: int | None
    replaces_spaces: bool = False  # the model's library stores each space in `names` as an underscore


class ExtractionPlan(NamedTuple):
    """What to extract from files to obtain a model's input columns."""

    feature_set: str
    vocabulary: list[str] | None = None
    notes: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()  # extracted columns that the model was not trained on


class ExtractionOptions(NamedTuple):
    """The arguments of `FeatureSet.create_extractor`."""

    vocabulary: Sequence[str] | None = None  # the requested columns; None lets the feature set select them
    entry_name: EntryName = "original"
    samples: Sequence[Sample] = ()  # the files to select a vocabulary from
    workers: int | None = None
    mapper: Mapper | None = None  # reads `samples`; None is `map_isolated`


class EncodedRow(NamedTuple):
    """The feature values of one file, in the serialised form that the row cache stores."""

    numbers: bytes
    texts: list[str]


class Extractor(Protocol):
    """Computes the columns `names` from files. It is pickled to each worker."""

    names: list[str]
    cache_key: str  # must change whenever `extract_row` does, other than through dehusk's own source
    rejected_names: Sequence[str] = ()  # vocabulary columns that cannot be extracted
    notes: tuple[str, ...] = ()  # sentences for the report

    def extract_row(self, image: Image) -> EncodedRow:
        """Return the encoded values of `image`. Runs in an isolated worker."""

    def decode_columns(self, rows: Sequence[EncodedRow]) -> Iterator[tuple[list[str], Array]]:
        """Yield every column of `rows` once, as groups of names and (rows, columns) values; text has dtype `object`."""

    def create_table_decoder(self) -> TableDecoder:
        """Return the decoder for the batches of one table."""
        return TableDecoder(self)


class TableDecoder:
    """Decodes the batches of one table. A feature set with hashed columns extends it to count their tokens."""

    def __init__(self, extractor: Extractor) -> None:
        self._extractor = extractor

    def decode_batch(self, rows: Sequence[EncodedRow], categories: Array) -> Iterator[tuple[list[str], Array]]:
        """Decode `rows` as `Extractor.decode_columns` does. `categories` is (rows,) indices into CATEGORIES."""
        return self._extractor.decode_columns(rows)

    def build_bucket_tokens(self) -> BucketTokens | None:
        """Return the tokens hashed into each bucket column over all batches, or None without such columns."""
        return None


class LocatedFeature(NamedTuple):
    """The occurrences of one feature in one file."""

    ranges: Sequence[ByteRange]  # a sample of at most `max_hits`, evenly spaced over all hits
    value: FieldValue | None = None  # the column's value; None if it only records whether `ranges` is non-empty


class Locator(Protocol):
    """Finds the bytes behind the columns `names` in a file. It is pickled to each worker."""

    names: Collection[str]
    field_names: Collection[str] = ()  # those of `names` that are read from a fixed structure: a value and no ranges

    def locate_features(self, image: Image) -> Mapping[str, LocatedFeature]:
        """Return the hits in `image` of every column in `names`. Runs in an isolated worker."""


class FeatureSet(Protocol):
    """A set of columns that can be extracted from files. `features.registry` lists the implementations."""

    name: str  # the value of --features; stored in dataset files
    accepts_vocabulary: bool = False  # False if the columns are fixed
    encodes_json_records: bool = False  # each `EncodedRow.numbers` is a JSON object, which can be saved as JSONL

    def parse_column_name(self, name: str) -> Feature | None:
        """Return the feature that the column `name` denotes, or None if the name is not of this set."""

    def match_model_inputs(self, inputs: ModelInputs) -> ExtractionPlan | None:
        """Return the plan that gives the columns `inputs`, or None if they are not of this set."""

    def create_extractor(self, options: ExtractionOptions) -> Extractor:
        """Return an extractor of this set's columns; with `accepts_vocabulary`, of those in `options.vocabulary`."""

    def create_locator(self, features: Sequence[Feature], max_hits: int) -> Locator:
        """Return a locator of those `features` that this set can locate, with at most `max_hits` ranges for each."""
