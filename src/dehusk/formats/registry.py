"""The registry of table formats. To add one, define a `TableFormat` in its module and list it here."""

from dehusk.formats import columnar, dataset_file, delimited, npz, sorel, unsupported
from dehusk.formats.ember import reader as ember_reader
from dehusk.formats.packware import reader as packware_reader
from dehusk.formats.table_format import TableFormat

# The first format that matches a path reads it.
TABLE_FORMATS: tuple[TableFormat, ...] = (
    sorel.SOREL,
    ember_reader.EMBER,
    npz.NPZ,
    unsupported.UNSUPPORTED,
    dataset_file.DATASET_FILE,
    packware_reader.PACKWARE_PICKLE,
    columnar.PARQUET,
    columnar.FEATHER,
    delimited.DELIMITED_TEXT,  # matches every file, so it must be last
)
