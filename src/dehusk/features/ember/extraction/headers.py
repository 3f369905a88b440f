"""The `header` group of both versions."""

from typing import Any

import pefile

from dehusk.features.ember import constants as tables
from dehusk.features.ember.columns import V2_OPTIONAL_FIELDS

_COFF = {
    "timestamp": "TimeDateStamp",
    "number_of_sections": "NumberOfSections",
    "number_of_symbols": "NumberOfSymbols",
    "sizeof_optional_header": "SizeOfOptionalHeader",
    "pointer_to_symbol_table": "PointerToSymbolTable",
}
_SIZES = "code headers image initialized_data uninitialized_data stack_reserve stack_commit heap_reserve heap_commit"
_OPTIONAL = {
    "magic": "Magic",
    **{key: key.title().replace("_", "") for key in tables.VERSION_FIELDS},
    **{f"sizeof_{key}": "SizeOf" + key.title().replace("_", "") for key in _SIZES.split()},
    "address_of_entrypoint": "AddressOfEntryPoint",
    "base_of_code": "BaseOfCode",
    "image_base": "ImageBase",
    "section_alignment": "SectionAlignment",
    "checksum": "CheckSum",
    "number_of_rvas_and_sizes": "NumberOfRvaAndSizes",
}
_FILE_FLAGS = {name: pefile.IMAGE_CHARACTERISTICS[f"IMAGE_FILE_{name}"] for name in tables.FILE_FLAGS}
_DLL_FLAGS = {name: pefile.DLL_CHARACTERISTICS[f"IMAGE_DLLCHARACTERISTICS_{name}"] for name in tables.DLL_FLAGS}

# Version 2 hashes the names that LIEF 0.9.0 prints.
_UNNAMED = "???"
_LIEF_FLAG_NAMES = {"AGGRESIVE_WS_TRIM": "AGGRESSIVE_WS_TRIM", "32BIT_MACHINE": "CHARA_32BIT_MACHINE"}
_V2_FILE_FLAGS = {_LIEF_FLAG_NAMES.get(name, name): bit for name, bit in _FILE_FLAGS.items() if name != "16BIT_MACHINE"}
_V2_MACHINES = (
    "UNKNOWN AM33 AMD64 ARM ARMNT ARM64 EBC I386 IA64 M32R MIPS16 MIPSFPU MIPSFPU16 POWERPC POWERPCFP R4000 "
    "SH3 SH3DSP SH4 SH5 THUMB WCEMIPSV2"
)
_V2_MACHINE_NAMES = {pefile.MACHINE_TYPE[f"IMAGE_FILE_MACHINE_{name}"]: name for name in _V2_MACHINES.split()}


def list_flag_names(value: int, flags: dict[str, int]) -> list[str]:
    """Return the names in `flags` whose mask shares any bit with `value`.

    Both references do this, so one section alignment value sets several names.
    """
    return [name for name, bits in flags.items() if value & bits]


def extract_v3_header(pe: pefile.PE) -> dict[str, Any]:
    coff, optional = pe.FILE_HEADER, pe.OPTIONAL_HEADER
    return {
        "coff": {
            **{key: getattr(coff, field) for key, field in _COFF.items()},
            "machine": pefile.MACHINE_TYPE.get(coff.Machine, tables.MACHINES[0]),
            "characteristics": list_flag_names(coff.Characteristics, _FILE_FLAGS),
        },
        "optional": {
            **{key: getattr(optional, field) for key, field in _OPTIONAL.items()},
            "base_of_data": 0,
            "subsystem": pefile.SUBSYSTEM_TYPE.get(optional.Subsystem, tables.SUBSYSTEMS[0]),
            "dll_characteristics": list_flag_names(optional.DllCharacteristics, _DLL_FLAGS),
        },
        "dos": {key: getattr(pe.DOS_HEADER, key) for key in tables.DOS_FIELDS},
    }


def extract_v2_header(pe: pefile.PE) -> dict[str, Any]:
    coff, optional = pe.FILE_HEADER, pe.OPTIONAL_HEADER
    return {
        "coff": {
            "timestamp": coff.TimeDateStamp,
            "machine": _V2_MACHINE_NAMES.get(coff.Machine, _UNNAMED),
            "characteristics": list_flag_names(coff.Characteristics, _V2_FILE_FLAGS),
        },
        "optional": {
            "subsystem": pefile.SUBSYSTEM_TYPE.get(optional.Subsystem, _UNNAMED).removeprefix("IMAGE_SUBSYSTEM_"),
            "dll_characteristics": list_flag_names(optional.DllCharacteristics, _DLL_FLAGS),
            "magic": "PE32_PLUS" if pe.PE_TYPE == pefile.OPTIONAL_HEADER_MAGIC_PE_PLUS else "PE32",
            **{key: getattr(optional, _OPTIONAL[key]) for key in V2_OPTIONAL_FIELDS},
        },
    }
