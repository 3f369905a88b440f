"""Read text as UTF-8, whether it was saved as UTF-8, UTF-16 or Windows-1252."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

CHUNK_BYTES = 1 << 20
# What Excel, Notepad and PowerShell write in Western locales.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def open_as_utf8(stream: IO[bytes] | io.BufferedIOBase) -> io.BufferedReader[Any]:
    """Return the buffered `stream` transcoded to UTF-8. Content that is taken for UTF-8 is not validated."""
    return io.BufferedReader(_ChunkReader(_iter_utf8_chunks(stream)), CHUNK_BYTES)


def _iter_utf8_chunks(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    chunks = iter(lambda: stream.read(CHUNK_BYTES), b"")
    for chunk in chunks:
        if chunk.isascii() and b"\0" not in chunk:  # identical in UTF-8 and Windows-1252, so it identifies neither
            yield chunk
            continue
        chunk += stream.read(4)  # completes a UTF-8 sequence that begins at the end of the chunk
        encoding, remaining_chunks = _detect_encoding(chunk), chain([chunk], chunks)
        if encoding == "utf-8":
            yield from remaining_chunks
        else:
            yield from map(str.encode, codecs.iterdecode(remaining_chunks, encoding))


def _detect_encoding(sample: bytes) -> str:
    """Return one of ENCODINGS. Binary content, such as text with many control characters, is treated as UTF-8."""
    import chardet

    return chardet.detect(sample, max_bytes=len(sample), include_encodings=ENCODINGS)["encoding"] or "utf-8"


class _ChunkReader(io.RawIOBase):
    """A raw stream over the non-empty byte strings that `chunks` yields."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._unread = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(self._unread))
        buffer[:byte_count], self._unread = self._unread[:byte_count], self._unread[byte_count:]
        return byte_count
