"""Build small, inert, valid PE files from a specification, never from a sample."""

from collections.abc import Sequence
from struct import pack

import numpy as np

from dehusk.core.seeds import create_rng
from dehusk.pe.synthetic.authenticode import build_certificate_table
from dehusk.pe.synthetic.headers import build_headers, compute_header_size
from dehusk.pe.synthetic.layout import (
    CODE,
    DISCARD,
    EXECUTE,
    FILE_ALIGNMENT,
    INITIALISED,
    READ,
    UNINITIALISED,
    WRITE,
    Directory,
    Layout,
    Section,
    pad_bytes,
)
from dehusk.pe.synthetic.resources import add_resources, build_resources
from dehusk.pe.synthetic.spec import PeSpec
from dehusk.pe.synthetic.tables import (
    add_debug_record,
    add_exports,
    add_function_table,
    add_imports,
    build_relocation_table,
)

RETURN_ZERO = bytes.fromhex("31c0 c3")  # xor eax, eax; ret
RETURN_ZERO_FROM_DLL_MAIN = bytes.fromhex("31c0 c20c00")  # on x86 it pops three arguments
CALL_THROUGH_SLOT = bytes.fromhex("ff15 00000000")
CALL_FRAME = {False: (b"\x55\x8b\xec", b"\x5d\xc3"), True: (b"\x48\x83\xec\x28", b"\x48\x83\xc4\x28\xc3")}
# Resembles a bit-stream copy loop, on x86 and x64: push rsi; push rdi; or ebp, -1; mov al, [rsi]; mov [rdi], al;
# add ebx, ebx; adc eax, eax; add ebx, ebx; adc ecx, ecx; pop rdi; pop rsi; ret
STUB = bytes.fromhex("56 57 83cdff 8a06 8807 01db 11c0 01db 11c9 5f 5e c3")
STUB_IMPORTS = ("LoadLibraryA", "GetProcAddress", "VirtualProtect", "ExitProcess")
MIN_PAYLOAD_BYTES = 0x1000


def build_pe(spec: PeSpec) -> bytes:
    """Return the PE file that `spec` describes. Equal specifications give identical bytes."""
    rng = create_rng(spec.seed, "synthetic PE")
    layout = Layout(compute_header_size(spec))
    (_add_packed_sections if spec.packed else _add_unpacked_sections)(spec, layout, rng)
    body = b"".join(pad_bytes(bytes(section.content), FILE_ALIGNMENT) for section in layout.sections) + spec.overlay
    if spec.signature:
        body, table = pad_bytes(body, 8), build_certificate_table(spec.signature, rng)
        layout.directories[Directory.CERTIFICATE] = (layout.header_size + len(body), len(table))
        body += table
    return build_headers(spec, layout) + body


def _add_unpacked_sections(spec: PeSpec, layout: Layout, rng: np.random.Generator) -> None:
    text = layout.add_section(".text", CODE | EXECUTE | READ)
    layout.entry = _add_entry_function(spec, text)
    functions = [_add_function(text, spec.code)] if spec.code else []
    called = [name for names in spec.imports.values() for name in names if name not in spec.uncalled]
    if called:
        functions.append(_add_import_calls(spec, text, len(called)))

    constants = layout.add_section(".rdata", INITIALISED | READ)
    slots = add_imports(layout, constants, spec.imports, spec.is_64)
    called_slots = [slot for name, slot in slots if name not in spec.uncalled]
    relocation_rvas = _link_calls(spec, text, functions[-1][0], called_slots) if called else []
    relocation_rvas.append(
        constants.append_bytes(pack("<Q", spec.image_base + layout.entry), 8)
    )  # at least one relocation
    for string in spec.strings:
        constants.append_string(string)
    if spec.pdb_path:
        add_debug_record(layout, constants, spec.pdb_path, rng.bytes(16), spec.timestamp)
    if spec.exports:
        add_exports(layout, constants, spec.exports, layout.entry)
    if spec.is_64 and functions:
        add_function_table(layout, constants, functions)

    if spec.data:
        layout.add_section(".data", INITIALISED | READ | WRITE).append_bytes(spec.data)
    if resources := build_resources(spec):
        add_resources(layout, layout.add_section(".rsrc", INITIALISED | READ), resources)
    if spec.relocations:
        section = layout.add_section(".reloc", INITIALISED | DISCARD | READ)
        layout.add_directory(Directory.RELOCATION, section, build_relocation_table(relocation_rvas, spec.is_64))


def _add_packed_sections(spec: PeSpec, layout: Layout, rng: np.random.Generator) -> None:
    """Reproduce UPX's section layout. The payload is random bytes, so it cannot be unpacked."""
    size = MIN_PAYLOAD_BYTES + (len(spec.code) + len(spec.data) + sum(map(len, spec.strings))) // 2
    layout.add_section("UPX0", UNINITIALISED | EXECUTE | READ | WRITE).reserved = 4 * size
    body = layout.add_section("UPX1", INITIALISED | EXECUTE | READ | WRITE)
    body.append_bytes(rng.bytes(size))
    layout.entry = _add_entry_function(spec, body)
    _add_function(body, STUB)
    calls, _ = _add_import_calls(spec, body, len(STUB_IMPORTS))

    resources = build_resources(spec)
    last_section = layout.add_section(".rsrc" if resources else "UPX2", INITIALISED | READ | WRITE)
    if resources:
        add_resources(layout, last_section, resources)
    first_imports = {library: names[:1] for library, names in spec.imports.items() if library.lower() != "kernel32.dll"}
    slots = add_imports(layout, last_section, {"KERNEL32.DLL": STUB_IMPORTS, **first_imports}, spec.is_64)
    _link_calls(spec, body, calls, [slot for _, slot in slots[: len(STUB_IMPORTS)]])


def _add_function(section: Section, code: bytes) -> tuple[int, int]:
    """Append `code`, padded with int3 to 16 bytes, and return its start and end RVAs."""
    start = section.append_bytes(code + b"\xcc" * (-len(code) % 16), 16)
    return start, start + len(code)


def _add_entry_function(spec: PeSpec, section: Section) -> int:
    return _add_function(section, RETURN_ZERO_FROM_DLL_MAIN if spec.dll and not spec.is_64 else RETURN_ZERO)[0]


def _add_import_calls(spec: PeSpec, section: Section, count: int) -> tuple[int, int]:
    prologue, epilogue = CALL_FRAME[spec.is_64]
    return _add_function(section, prologue + CALL_THROUGH_SLOT * count + epilogue)


def _link_calls(spec: PeSpec, section: Section, function: int, slots: Sequence[int]) -> list[int]:
    """Point the calls in `function` at `slots`, and return the RVAs of the operands that need relocation."""
    first = function + len(CALL_FRAME[spec.is_64][0]) + 2
    operands = [first + len(CALL_THROUGH_SLOT) * index for index in range(len(slots))]
    for operand, slot in zip(operands, slots, strict=True):
        section.overwrite_bytes(operand, pack("<I", slot - (operand + 4) if spec.is_64 else spec.image_base + slot))
    return [] if spec.is_64 else operands
