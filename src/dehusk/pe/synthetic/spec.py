"""The specification of a synthetic PE file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class RichEntry(NamedTuple):
    product: int
    build: int
    uses: int


@dataclass(frozen=True)
class Signature:
    """Names for an Authenticode structure. Its keys and signatures are random bytes, so it fails verification."""

    subject: str = "Example Software (synthetic)"
    issuer: str = "Example Code Signing CA (synthetic)"
    time_stamped: bool = True  # adds a certificate with the time-stamping key purpose


@dataclass(frozen=True, kw_only=True)
class PeSpec:
    """The content of a file.

    The entry point and exports return immediately; `code` and import calls are unreachable.
    """

    is_64: bool = False
    dll: bool = False
    code: bytes = b""
    imports: Mapping[str, Sequence[str | int]] = field(default_factory=dict)  # library: names or ordinals
    uncalled: Sequence[str | int] = ()  # imports that get no call site
    exports: Sequence[str] = ()
    strings: Sequence[str] = ()  # ASCII, each between zero bytes, in read-only data
    data: bytes = b""  # writable data
    rich: Sequence[RichEntry] = ()
    linker: tuple[int, int] = (14, 0)
    timestamp: int = 1_600_000_000
    pdb_path: str | None = None
    relocations: bool = False
    version_info: Mapping[str, str] = field(default_factory=dict)
    manifest: str | None = None
    string_table: Sequence[str] = ()
    raw_resource: bytes = b""  # RT_RCDATA
    signature: Signature | None = None
    overlay: bytes = b""  # precedes the signature
    packed: bool = False  # random bytes replace the code, data, exports, debug record and most imports
    section_names: Mapping[str, str] = field(default_factory=dict)  # renames, such as {"UPX0": ".text"}
    seed: int = 0

    @property
    def image_base(self) -> int:
        return 0x1_4000_0000 if self.is_64 else 0x40_0000
