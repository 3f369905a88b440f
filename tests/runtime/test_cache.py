import os
import random

import pytest

from dehusk.runtime.cache import BLOCK_BYTES, SHARD_COUNT, Cache, get_cache_directory


def list_entries():
    return [path for path in get_cache_directory().rglob("*") if path.is_file()]


def test_cache_persists_entries_with_private_permissions():
    Cache("rows").put("key", b"content")
    assert Cache("rows").get("key") == b"content"
    assert Cache("rows").get("other") is Cache("others").get("key") is None
    assert not any(path.stat().st_mode & 0o077 for path in get_cache_directory().rglob("*"))


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]]
)
def test_cache_treats_corrupt_entry_as_miss(corrupt):
    cache = Cache("rows")
    cache.put("key", b"content")
    (path,) = list_entries()
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"content")
    assert cache.get("key") == b"content"


def test_cache_evicts_least_recently_used_entries():
    cache, rng = Cache("rows", max_bytes=SHARD_COUNT * 4 * BLOCK_BYTES), random.Random(0)
    cache.put("used", b"content")
    (used_entry,) = list_entries()
    foreign_file = used_entry.with_name("notes.txt")
    foreign_file.write_text("not a cache entry")
    for number in range(1000):
        os.utime(used_entry, (0, 0))
        assert cache.get("used") == b"content"
        cache.put(str(number), rng.randbytes(3000))
    cache.put("too large", rng.randbytes(5 * BLOCK_BYTES))
    assert SHARD_COUNT < len(list_entries()) <= SHARD_COUNT * 4 + 1
    assert cache.get("too large") is None
    assert foreign_file.exists()


def test_unusable_directory_disables_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DEHUSK_CACHE", str(tmp_path / "file"))
    cache = Cache("rows")
    cache.put("key", b"content")
    assert cache.get("key") is None
