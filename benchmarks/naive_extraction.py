"""packware's columns from pefile, Capstone and Python sets: the benchmark baseline and the tests' reference."""

import ast
import math
import re
from collections import Counter
from statistics import mean

import capstone
import pefile

MODES = {
    0x14C: (capstone.CS_ARCH_X86, capstone.CS_MODE_32),
    0x8664: (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    0xAA64: (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}


def compute_entropy(data):
    return -sum(count / len(data) * math.log2(count / len(data)) for count in Counter(data).values())


def disassemble_code(machine, code, offset=0):
    """Return the (offset, mnemonic) of each instruction; undecodable bytes give ".byte"."""
    decoder = capstone.Cs(*MODES[machine])
    decoder.skipdata = True
    return [(address, mnemonic) for address, _, mnemonic, _ in decoder.disasm_lite(code, offset)]


def read_section(pe, section):
    return pe.__data__[section.PointerToRawData : section.PointerToRawData + section.SizeOfRawData]


def find_entry_section(pe):
    entry = pe.OPTIONAL_HEADER.AddressOfEntryPoint
    return pe.get_section_by_rva(entry) if entry else None


def extract_opcode_ngrams(pe, lengths=(1, 2, 3, 4)):
    result = set()
    for section in pe.sections:
        if pe.FILE_HEADER.Machine in MODES and (
            section.Characteristics & 0x2000_0020 or section is find_entry_section(pe)
        ):
            mnemonics = [
                mnemonic for _, mnemonic in disassemble_code(pe.FILE_HEADER.Machine, read_section(pe, section))
            ]
            for length in lengths:
                result.update(zip(*(mnemonics[skip:] for skip in range(length)), strict=False))
    return result


def extract_strings(data):
    return set(re.findall(rb"[\t -~]{4,}", data))


def extract_ngrams(data, length=6):
    return {data[start : start + length] for start in range(len(data) - length + 1)}


def extract_symbols(pe):
    """Return the names of the DLL, import and export columns that are set."""
    result = set()
    for library in getattr(pe, "DIRECTORY_ENTRY_IMPORT", []):
        result.add(library.dll.decode().lower().removesuffix(".dll") + ".dll")
        named = [
            entry.name for entry in library.imports if entry.name and entry.name != b"ord%d" % (entry.ordinal or 0)
        ]
        result.update("imp_" + name.decode().lower() for name in named)
    if hasattr(pe, "DIRECTORY_ENTRY_EXPORT"):
        result.update("exp_" + entry.name.decode().lower() for entry in pe.DIRECTORY_ENTRY_EXPORT.symbols if entry.name)
    return result


def iterate_resource_leaves(directory):
    for entry in directory.entries:
        yield from iterate_resource_leaves(entry.directory) if hasattr(entry, "directory") else [entry.data.struct]


def extract_section_fields(pe, section):
    return {
        "name": section.Name.rstrip(b"\0").decode(),
        **{f"characteristics_bit{bit}": bool(section.Characteristics >> bit & 1) for bit in range(32)},
        "size": section.SizeOfRawData,
        "virtualSize": section.Misc_VirtualSize,
        "virtualAddress": section.VirtualAddress,
        "physicalAddress": section.Misc_PhysicalAddress,
        "entropy": compute_entropy(read_section(pe, section)),
        "rawAddress(pointerToRawData)": section.PointerToRawData,
        "pointerToRelocations": section.PointerToRelocations,
        "numberOfRelocations": section.NumberOfRelocations,
    }


def summarise_values(subject, quantity, values):
    statistics = {"Mean": mean, "Min": min, "Max": max} if values else {}
    return {
        f"pesectionProcessed_{subject}{name}{quantity}": statistic(values) for name, statistic in statistics.items()
    }


def extract_fields(pe, data):
    values = {"generic_fileSize": len(data), "generic_fileEntropy": compute_entropy(data)}
    for header in pe.FILE_HEADER, pe.OPTIONAL_HEADER:
        values |= {f"header_{key}": getattr(header, key) for keys in header.__keys__ for key in keys}
    values |= {f"header_characteristics_bit{bit}": bool(pe.FILE_HEADER.Characteristics >> bit & 1) for bit in range(16)}

    sections = [extract_section_fields(pe, section) for section in pe.sections]
    for number, section in enumerate(sections, 1):
        values |= {f"pesection_{number}_{key}": value for key, value in section.items()}
    if entry := find_entry_section(pe):
        sections.append(sections[pe.sections.index(entry)])
        values |= {f"pesectionProcessed_entrypointSection_{key}": value for key, value in sections[-1].items()}
    for quantity, key in ("Entropy", "entropy"), ("Size", "size"), ("VirtualSize", "virtualSize"):
        values |= summarise_values("sections", quantity, [section[key] for section in sections])

    leaves = iterate_resource_leaves(pe.DIRECTORY_ENTRY_RESOURCE) if hasattr(pe, "DIRECTORY_ENTRY_RESOURCE") else []
    resources = [(compute_entropy(pe.get_data(leaf.OffsetToData, leaf.Size)), leaf.Size) for leaf in leaves]
    values |= summarise_values("resources", "Entropy", [entropy for entropy, _ in resources])
    values |= summarise_values("resources", "Size", [size for _, size in resources])
    values["pesectionProcessed_resources_nb"] = len(resources)
    return values | extract_rich_fields(pe, data)


def extract_rich_fields(pe, data):
    """Return the Rich header columns. pefile finds the header only at offset 0x80."""
    rich = pe.parse_rich_header()
    if not rich or len(rich["values"]) > 2 * 21:
        return {}
    tools = list(zip(rich["values"][::2], rich["values"][1::2], strict=True))
    terms = [(byte, offset) for offset, byte in enumerate(data[:0x80]) if not 0x3C <= offset < 0x40] + tools
    checksum = (0x80 + sum(value << rotation % 32 | value >> 32 - rotation % 32 for value, rotation in terms)) % 2**32
    values = {"rich_offset": 0x80, "rich_csum_calc": checksum, "rich_csum_file": int.from_bytes(rich["key"], "little")}
    for index, (tool, uses) in enumerate(tools):
        values |= {f"rich_cnt_{index}": uses, f"rich_mcv_{index}": tool & 0xFFFF, f"rich_pid_{index}": tool >> 16}
    return values


def parse_pe(data):
    pe = pefile.PE(data=data, fast_load=True)
    pe.parse_data_directories(directories=[0, 1, 2])
    return pe


class NaiveExtractor:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self.patterns = {"ngram": {}, "string": {}, "opcode": {}}
        for name in vocabulary:
            family, _, rest = name.partition("_")
            if family in self.patterns:
                self.patterns[family][name] = tuple(rest.split("_")) if family == "opcode" else ast.literal_eval(rest)

    def __call__(self, data):
        """Return the row of the file `data`, in vocabulary order."""
        pe = parse_pe(data)
        names = extract_symbols(pe)
        values = extract_fields(pe, data) | dict.fromkeys(names, True)
        values["api_import_nb"] = sum(name.startswith("imp_") for name in names)
        values["api_export_nb"] = sum(name.startswith("exp_") for name in names)
        values["dll_import_nb"] = len(names) - values["api_import_nb"] - values["api_export_nb"]
        present = {"string": extract_strings(data), "ngram": set()}
        present["opcode"] = extract_opcode_ngrams(pe, set(map(len, self.patterns["opcode"].values())))
        for length in set(map(len, self.patterns["ngram"].values())):
            present["ngram"] |= extract_ngrams(data, length)
        for family, patterns in self.patterns.items():
            values |= {name: item in present[family] for name, item in patterns.items()}
        return [values.get(name, "none" if is_section_name(name) else 0) for name in self.vocabulary]


def is_section_name(column):
    return column.startswith("pesection") and column.endswith("_name")
