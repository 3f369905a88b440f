"""Excerpts of hits: their bytes, and the disassembly or certificate field. This runs in an isolated worker."""

from dehusk.core.arrays import Array
from dehusk.core.sample import Sample
from dehusk.evidence.located.hit_context import HitContextResolver
from dehusk.evidence.located.search import Hit
from dehusk.features.field_locations import locate_field
from dehusk.pe.certificate import describe_field
from dehusk.pe.disassembly import Instruction, disassemble_range
from dehusk.pe.files import compute_digests, read_file
from dehusk.pe.image import Image
from dehusk.pe.regions.spans import Region
from dehusk.rules.locations import HitContext, HitRole
from dehusk.schema.observations import DisassemblyLine, Excerpt

HEX_ROW_BYTES = 16
CONTEXT_BYTES = 24
CONTEXT_INSTRUCTIONS = 4
MAX_EXCERPT_HIT_BYTES = 96
MAX_STUB_BYTES = 0x4000  # from the entry point
_PRINTABLE_TRANSLATION = bytes(byte if 0x20 <= byte < 0x7F else ord(".") for byte in range(256))


def create_hit_excerpts(library_fingerprints: Array | None, request: tuple[Sample, list[Hit]]) -> list[Excerpt]:
    """A worker job: excerpt each hit of `request`, in its sample."""
    sample, hits = request
    resolver = HitContextResolver(Image(read_file(sample.path)), library_fingerprints)
    (sha256,) = compute_digests(resolver.image.data, ["sha256"], sample.sha256)
    return [create_excerpt(resolver, *hit, sample, sha256) for hit in hits]


def create_excerpt(
    resolver: HitContextResolver, context: HitContext, offset: int, length: int, sample: Sample, sha256: str
) -> Excerpt:
    """Return the hit of `length` bytes at `offset`, with its surrounding bytes and disassembly or certificate field."""
    data, anchor = resolver.image.data, resolver.regions.select_anchor_offset(offset, length)
    start = max(offset - CONTEXT_BYTES, 0) // HEX_ROW_BYTES * HEX_ROW_BYTES
    stop = -(-(offset + min(length, MAX_EXCERPT_HIT_BYTES) + CONTEXT_BYTES) // HEX_ROW_BYTES) * HEX_ROW_BYTES
    certificate_field = None
    if context.location.region is Region.CERTIFICATE:
        span = resolver.regions.find_span(anchor)
        certificate_field = describe_field(
            data[span.start : span.stop], max(offset - span.start, 0), offset + length - span.start
        )
    return Excerpt(
        file=sample.name,
        sha256=sha256,
        category=sample.category,
        offset=offset,
        length=length,
        region=context.location.label,
        section=resolver.regions.find_section_name(anchor),
        detail=context.description,
        context_offset=start,
        hex=data[start:stop].hex(),
        text=data[start:stop].translate(_PRINTABLE_TRANSLATION).decode(),
        disassembly=_disassemble_excerpt(resolver, context, offset, length),
        certificate=certificate_field,
        string=context.text or context.library or None,
    )


def create_field_excerpts(sample: Sample, sha256: str, fields: list[tuple[str, list[str]]]) -> list[Excerpt | None]:
    """A worker job: excerpt the bytes that store each of `fields`, which are (feature name, its bucket's tokens)."""
    image = Image(read_file(sample.path))
    resolver = HitContextResolver(image)
    spans = (locate_field(image, name, tokens) for name, tokens in fields)
    return [
        create_excerpt(resolver, HitContext(resolver.regions.place_at(span[0])), *span, sample, sha256)
        if span
        else None
        for span in spans
    ]


def _disassemble_excerpt(
    resolver: HitContextResolver, context: HitContext, offset: int, length: int
) -> tuple[DisassemblyLine, ...]:
    region = context.location.region
    if region is Region.IMPORTS and (call_offset := resolver.find_call_offset(offset, length)) is not None:
        offset, length = call_offset, 1
    elif region not in (Region.CODE, Region.STUB) or context.role in (HitRole.READABLE_STRING, HitRole.NUMBER_TABLE):
        return ()
    excerpt_length = min(length, MAX_EXCERPT_HIT_BYTES)
    instructions = _disassemble_from_entry(resolver.image, offset, excerpt_length) if region is Region.STUB else []
    return tuple(
        DisassemblyLine(
            offset=instruction.offset,
            hex=resolver.image.data[instruction.offset : instruction.offset + instruction.size].hex(),
            text=instruction.text,
            in_hit=instruction.offset < offset + length and offset < instruction.offset + instruction.size,
        )
        for instruction in instructions or resolver.code.disassemble_hit(offset, excerpt_length, CONTEXT_INSTRUCTIONS)
    )


def _disassemble_from_entry(image: Image, offset: int, length: int) -> list[Instruction]:
    """A linear sweep leaves the compressed payload at an arbitrary byte; the entry point is an instruction boundary."""
    entry_offset = image.rva_to_offset(image.entry_rva)
    if entry_offset is None or not 0 <= offset - entry_offset <= MAX_STUB_BYTES:
        return []
    decoded = disassemble_range(image, entry_offset, offset - entry_offset + length + 3 * CONTEXT_INSTRUCTIONS)
    before_count = sum(instruction.offset + instruction.size <= offset for instruction in decoded)
    return decoded[max(before_count - CONTEXT_INSTRUCTIONS, 0) :]
