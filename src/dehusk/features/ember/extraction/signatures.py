"""Version 3's `authenticode` group."""

import struct
from collections.abc import Iterator

import pefile

from dehusk.features.ember.columns import SIGNATURE_FIELDS
from dehusk.pe.image import CERTIFICATE_TABLE

ENTRY_HEADER = struct.Struct("<IHH")
REVISION_2, SIGNED_DATA = 0x200, 2


def extract_signature_group(pe: pefile.PE) -> dict[str, float]:
    """Return the `authenticode` group of `pe`.

    A malformed certificate table counts as no signature; only a malformed signature sets `parse_error`.
    """
    group: dict[str, float] = dict.fromkeys(SIGNATURE_FIELDS, 0)
    for blob in _iterate_signature_blobs(pe):
        from dehusk.features.ember.extraction.authenticode import read_signatures

        try:
            signatures = read_signatures(blob)
        except ValueError:
            return group | {"parse_error": 1}
        for program_name, countersigned_at, self_issued in signatures:
            group["num_certs"] += 1
            group["chain_max_depth"] = max(group["chain_max_depth"], len(self_issued))
            if program_name is None:
                group["empty_program_name"] = 1
            if countersigned_at is None:
                group["no_countersigner"] = 1
            else:
                group["latest_signing_time"] = max(group["latest_signing_time"], countersigned_at)
                group["signing_time_diff"] = countersigned_at - pe.FILE_HEADER.TimeDateStamp
            for is_self_issued in self_issued[:-1]:  # the reference never looks at the last
                if is_self_issued is None:
                    return group | {"parse_error": 1}
                group["self_signed"] = max(group["self_signed"], int(is_self_issued))
    return group


def _iterate_signature_blobs(pe: pefile.PE) -> Iterator[bytes]:
    entries = pe.OPTIONAL_HEADER.DATA_DIRECTORY
    if pe.PE_TYPE is None or len(entries) <= CERTIFICATE_TABLE:
        return
    table, data = entries[CERTIFICATE_TABLE], pe.__data__
    offset, end = table.VirtualAddress, table.VirtualAddress + table.Size
    headers_end = pe.OPTIONAL_HEADER.get_file_offset() + pe.FILE_HEADER.SizeOfOptionalHeader
    if not table.get_file_offset() + table.sizeof() <= headers_end <= offset or end > len(data):
        return
    while offset + ENTRY_HEADER.size < end:
        length, revision, certificate_type = ENTRY_HEADER.unpack_from(data, offset)
        if not ENTRY_HEADER.size < length <= end - offset or revision != REVISION_2:
            return
        if certificate_type == SIGNED_DATA:
            yield data[offset + ENTRY_HEADER.size : offset + length]
        offset += length + -length % 8
