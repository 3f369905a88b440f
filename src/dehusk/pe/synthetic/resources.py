"""The resource tree: a string table, raw data, version information and a manifest."""

from collections.abc import Mapping, Sequence
from struct import pack

from dehusk.pe.synthetic.layout import Directory, Layout, Section, pad_bytes
from dehusk.pe.synthetic.spec import PeSpec

STRING, RAW_DATA, VERSION, MANIFEST = 6, 10, 16, 24
ENGLISH, UNICODE = 0x409, 1200
SUBDIRECTORY = 1 << 31


def build_resources(spec: PeSpec) -> dict[int, list[bytes]]:
    """Return the resource contents of `spec` by resource type, omitting empty types."""
    resources = {
        STRING: _build_string_blocks(spec.string_table),
        RAW_DATA: [spec.raw_resource] if spec.raw_resource else [],
        VERSION: [_build_version_resource(spec.version_info)] if spec.version_info else [],
        MANIFEST: [spec.manifest.encode()] if spec.manifest else [],
    }
    return {kind: contents for kind, contents in resources.items() if contents}


def add_resources(layout: Layout, section: Section, resources: Mapping[int, Sequence[bytes]]) -> None:
    """Write the tree of `resources` to `section`, which must be empty: tree offsets are relative to its start."""

    def append_directory(identifiers: Sequence[int], link: int | None = None) -> list[int]:
        """Append a directory, point the parent's `link` at it, and return the RVA of each entry's link field."""
        start = section.append_bytes(pack("<14xH", len(identifiers)))
        if link is not None:
            section.overwrite_bytes(link, pack("<I", SUBDIRECTORY | start - section.address))
        return [section.append_bytes(pack("<I4x", identifier)) + 4 for identifier in identifiers]

    leaves = []
    for type_link, contents in zip(append_directory(list(resources)), resources.values(), strict=True):
        for name_link, content in zip(append_directory(range(1, len(contents) + 1), type_link), contents, strict=True):
            [language_link] = append_directory([ENGLISH], name_link)
            leaf = section.append_bytes(bytes(16))
            section.overwrite_bytes(language_link, pack("<I", leaf - section.address))
            leaves.append((leaf, content))
    for leaf, content in leaves:
        section.overwrite_bytes(leaf, pack("<II", section.append_bytes(content, 8), len(content)))
    layout.directories[Directory.RESOURCE] = (section.address, len(section.content))


def _build_string_blocks(strings: Sequence[str]) -> list[bytes]:
    encoded = [text.encode("utf-16-le") for text in strings] + [b""] * (-len(strings) % 16)
    counted = [pack("<H", len(text) // 2) + text for text in encoded]
    return [b"".join(counted[start : start + 16]) for start in range(0, len(counted), 16)]


def _build_version_resource(fields: Mapping[str, str]) -> bytes:
    fixed = pack("<13I", 0xFEEF04BD, 0x10000, 0x10000, 0, 0x10000, 0, 0x3F, 0, 0x40004, 1, 0, 0, 0)
    table = _build_version_node(
        f"{ENGLISH:04x}{UNICODE:04x}", "", *(_build_version_node(*field) for field in fields.items())
    )
    translation = _build_version_node("Translation", pack("<HH", ENGLISH, UNICODE))
    children = _build_version_node("StringFileInfo", "", table), _build_version_node("VarFileInfo", "", translation)
    return _build_version_node("VS_VERSION_INFO", fixed, *children)


def _build_version_node(key: str, value: str | bytes, *children: bytes) -> bytes:
    is_text = isinstance(value, str)
    if isinstance(value, str):
        value = b"" if children else (value + "\0").encode("utf-16-le")
    node = pack("<2xHH", len(value) // 2 if is_text else len(value), is_text) + (key + "\0").encode("utf-16-le")
    for part in (value, *children):
        node = pad_bytes(node, 4) + part
    return pack("<H", len(node)) + node[2:]
