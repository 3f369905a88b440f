import openpyxl
import pytest

import dehusk
from dehusk import InputError
from dehusk.formats import delimited

HEADER, SAMPLES = "name,size,entropy,label\n", "a,10,1.5,0\nb,20,2.5,1\nc,35,3.5,1\nd,40,0.5,0\n"


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return dehusk.load(tmp_path / "t.csv", **options)

    return write_and_load


def test_reader_skips_units_and_totals_with_notes(load_text):
    dataset = load_text(f"{HEADER}text,bytes,bits,0/1\n{SAMPLES}TOTAL,105,8,2\n")
    assert (dataset.to_pandas()["size"].tolist(), dataset.labels.tolist()) == ([10, 20, 35, 40], [0, 1, 1, 0])
    assert [note.split(" of ")[0] for note in dataset.source.notes] == ["Skipped 1 row"] * 2


@pytest.mark.parametrize("row_count", range(100, 126, 5))
def test_reader_skips_totals_at_any_block_boundary(load_text, monkeypatch, row_count):
    monkeypatch.setattr(delimited, "MAX_BLOCK_BYTES", 256)
    assert len(load_text(HEADER + "a,10,1.5,0\n" * row_count + "Total,1,1,0\nMean,1,1,0\nMax,1,1,0\n")) == row_count


@pytest.mark.parametrize("last_row", [",105,8,", ",105,,", ",105,8,2", "all files,105,8,"])
def test_reader_rejects_uncaptioned_column_sums(load_text, last_row):
    with pytest.raises(InputError, match=r"last row of t\.csv holds the sums"):
        load_text(f"{HEADER}{SAMPLES}{last_row}\n")


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}{SAMPLES}e,105,7,1\n",  # one column's sum, by chance
        f"{HEADER}{SAMPLES}total.exe,1,1,1\n",
        f"{HEADER}e,?,n/a,0\n{SAMPLES}",
        "mode,size\nmax,1\nnone,2\nfast,3\nslow,9\nmax,4\n",
        "mode,size,label\nfast,1,benign\nfast,2,benign\nfast,3,benign\nslow,9,benign\nmax,4,malicious\n",
    ],
)
def test_reader_keeps_samples_that_resemble_summaries(load_text, text):
    assert len(load_text(text)) == 5


def test_distant_workbook_cell_adds_no_row_or_input(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["x", "label"], [5, 0], [7, 1]):
        workbook.active.append(row)
    workbook.active["XFD1048576"] = "remark"
    workbook.save(tmp_path / "t.xlsx")
    dataset = dehusk.load(tmp_path / "t.xlsx")
    assert (dataset.to_numpy().tolist(), len(dataset.table.columns)) == ([[5], [7]], 3)


def test_oversized_sparse_arff_is_rejected_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr("arff.ArffDecoder._decode_attribute", lambda *_: pytest.fail("parsing began"))
    attributes = "".join(f"@attribute a{number} numeric\n" for number in range(12_000))
    (tmp_path / "t.arff").write_text(f"@relation r\n{attributes}@data\n" + "{0 1}\n" * 10_000)
    with pytest.raises(InputError, match="limit of 100,000,000 cells"):
        dehusk.load(tmp_path / "t.arff")
