import os

import pytest

from dehusk.pe.files import MAX_FILE_BYTES, read_file
from dehusk.pe.image import MalformedFileError


def get_rejection_reason(path):
    with pytest.raises(MalformedFileError) as error:
        read_file(path)
    assert str(path.parent) not in error.value.reason
    return error.value.reason


def test_read_file_follows_symlink(tmp_path):
    (tmp_path / "file").write_bytes(b"MZ..")
    (tmp_path / "link").symlink_to("file")
    assert read_file(tmp_path / "link") == b"MZ.."


def test_read_file_rejects_special_and_missing_files(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert get_rejection_reason(tmp_path / "fifo") == get_rejection_reason(tmp_path) == "not a regular file"
    assert get_rejection_reason(tmp_path / "absent") == "cannot be read: No such file or directory"
    assert get_rejection_reason(tmp_path / "nul\0") == "cannot be read: its name is not a valid path"


def test_read_file_rejects_oversized_file(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert "the limit is 256 MiB" in get_rejection_reason(tmp_path / "large")
