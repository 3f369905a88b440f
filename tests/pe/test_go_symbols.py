import struct

import pytest

from dehusk.pe.go_symbols import find_go_library_ranges
from dehusk.pe.image import Image
from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec

NAMES = [
    "runtime.main",
    "net/http.Get",
    "main.main",
    "github.com/a/os.Run",
    "osprey/app.Run",
    "type:.eq.main.T",
    "gogo",
]


def build_function_table(word, function_count=None):
    names = b"".join(name.encode() + b"\0" for name in NAMES)
    header_size = 8 + 8 * struct.calcsize(word)
    table_size = 8 * len(NAMES) + 4
    fields = function_count or len(NAMES), 0, 0, header_size, 0, 0, 0, header_size + len(names)
    header = struct.pack(f"<I2xBB8{word}", 0xFFFF_FFF1, 1, struct.calcsize(word), *fields)
    table = b"".join(struct.pack("<II", 32 * index, table_size + 8 * index) for index in range(len(NAMES)))
    records = b"".join(struct.pack("<II", 0, names.index(name.encode() + b"\0")) for name in NAMES)
    return header + names + table + struct.pack("<I", 32 * len(NAMES)) + records


@pytest.mark.parametrize("word", ["I", "Q"])
def test_ranges_cover_only_standard_packages(word):
    image = Image(build_pe(PeSpec(code=b"\x90" * 256, data=build_function_table(word))))
    start = image.entry_section.offset
    assert find_go_library_ranges(image) == [range(start, start + 64), range(start + 160, start + 224)]


@pytest.mark.parametrize("function_count", [100_000, 2**40])
def test_table_longer_than_file_gives_no_ranges(function_count):
    assert find_go_library_ranges(Image(build_pe(PeSpec(data=build_function_table("Q", function_count))))) == []
