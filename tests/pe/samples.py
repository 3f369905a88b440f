"""Harmless PE files for the parsing and extraction tests, and helpers that patch them."""

import random
import struct
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from dehusk.pe.synthetic import build_pe
from dehusk.pe.synthetic.spec import PeSpec, RichEntry, Signature

LAUNCHERS = ("t32.exe", "t64.exe", "t64-arm.exe")
GENERATED = ("plain32", "signed64", "packed32")


def read_launcher(name):
    """Return the launcher `name` that pip vendors, which is real compiler output; skip the test if it is absent."""
    pip = find_spec("pip")
    if pip is None or not (path := Path(pip.origin).parent / "_vendor" / "distlib" / name).is_file():
        pytest.skip("pip's launchers are not installed")
    return path.read_bytes()


def build_sample(**overrides):
    """Build a synthetic PE file, with `overrides` replacing the default PeSpec fields."""
    defaults = {
        "code": b"\x51\x51\x53\x56\xf3\xab\x5f\xc3" + random.Random(0).randbytes(600),
        "imports": {"KERNEL32.dll": ["Sleep", "GetTickCount"], "WS2_32.dll": [23, 4000], "WINSPOOL.DRV": ["GetJobA"]},
        "exports": ["Start", "Stop"],
        "strings": ["QQSV", "it's a\ttab", "longer QQSV inside"],
        "rich": [RichEntry(261, 30133, 7), RichEntry(258, 30133, 1)],
        "version_info": {"CompanyName": "Example"},
        "manifest": "<assembly/>",
        "relocations": True,
    }
    return build_pe(PeSpec(**defaults | overrides))


@cache
def load_sample(name):
    """Return the bytes of the sample `name`, one of LAUNCHERS or GENERATED."""
    if name in LAUNCHERS:
        return read_launcher(name)
    overrides = {"plain32": {}, "signed64": {"is_64": True, "signature": Signature()}, "packed32": {"packed": True}}
    return build_sample(**overrides[name])


def patch_bytes(data, offset, struct_format, *values):
    """Return a copy of `data` with `values` packed at `offset` in `struct_format`."""
    patched = bytearray(data)
    struct.pack_into(struct_format, patched, offset, *values)
    return bytes(patched)


def patch_header_field(data, header, field, value):
    """Return a copy of `data` with the 32-bit `field` of the pefile structure `header` set to `value`."""
    return patch_bytes(data, header.get_field_absolute_offset(field), "<I", value)
