"""Parsing of PE header, section, resource and directory field names, with the aliases that public tables use."""

import re
from dataclasses import dataclass
from functools import cache

from dehusk.core.feature import Family, Feature
from dehusk.core.toml_files import read_packaged_toml
from dehusk.features.bookkeeping import normalise_name

_MAX_NAME_LENGTH = 120
# Prefixes that tables put before a field: pe.OPTIONAL_HEADER., header_coff_, general_, pesectionProcessed_.
_CONTAINERS = (
    r"(?:pesectionprocessed|(?:image)?(?:optional|opt|file|coff|dos|nt|pe)?(?:headers?|hdr)"
    r"|optional|coff|dos|general|generic|static|pe|oh|fh){0,4}"
)
_SECTION = re.compile(
    r"(?:pe)?(?:sectionprocessed)?(?:"
    r"(?P<entry>entry(?:point)?section|epsection|sectionentry(?:point)?(?=.))"
    r"|(?:sections?){0,2}(?:sec|section)s?(?P<number>\d+)"
    r"|(?P<end>first|last)section"
    r"|(?:sections?|sec)?(?P<named>text|[rpiex]?data|rsrc|reloc|bss|upx\d)(?:section)?"
    r")(?P<field>.*)"
)
# The presence or length of a standard section. A disassembly listing puts a colon after the name.
_BARE_SECTION = re.compile(r"(\.(?:i?text|code|[rpiexs]?data|rsrc|reloc|bss|tls|crt)):?", re.IGNORECASE)
_TRANSFORMED = re.compile(
    r"(?:log(?:1p|10|2)?|normali[sz]ed|scaled)(.{6,})|(.{6,}?)(?:log(?:1p|10|2)?|norm(?:ali[sz]ed)?|scaled)"
)
_COUNTED = re.compile(r"(?:count(?:of)?|numof|noof|nr|nb|total|n)(.{3,})|(.{3,}?)(?:count|cnt|num|number|nb)")
# ClaMP numbers its flags in its extractor's order, which is not the order of their bits.
_CLAMP_FLAGS = {
    f"{numbered}{number}": field + flag
    for numbered, field, flags in (
        (
            "fhchar",
            "characteristics",
            "relocsstripped executableimage linenumsstripped localsymsstripped aggressivewstrim largeaddressaware "
            "bytesreversedlo 32bitmachine debugstripped removablerunfromswap netrunfromswap system dll upsystemonly "
            "bytesreversedhi",
        ),
        (
            "ohdllchar",
            "dllcharacteristics",
            "dynamicbase forceintegrity nxcompat noisolation noseh nobind wdmdriver terminalserveraware highentropyva "
            "appcontainer guardcf",
        ),
    )
    for number, flag in enumerate(flags.split())
}


@dataclass(frozen=True)
class _AliasTable:
    """The aliases of fields.toml, compiled so that one regular expression matches them all."""

    any_field: re.Pattern[str]
    fields: dict[str, tuple[Family, re.Pattern[str]]]

    def match_name(self, normalised: str) -> tuple[Family, str, str] | None:
        """Return the family, canonical name and detail of the normalised name, or None if no alias matches."""
        match = self.any_field.fullmatch(normalised)
        if not match or not (token := match.lastgroup):
            return None
        family, pattern = self.fields[token]
        field_match = pattern.fullmatch(match[token])
        return family, token, " ".join(filter(None, field_match.groups())) if field_match else ""


@cache
def _load_field_definitions() -> dict[str, dict[str, list[str]]]:
    return read_packaged_toml("features/data/fields.toml")


@cache
def _compile_alias_table(is_per_section: bool) -> _AliasTable:
    fields = {
        token: (Family.SECTION if is_per_section else Family(table), re.compile(aliases))
        for table, entries in _load_field_definitions().items()
        if (table == "one_section") == is_per_section
        for token, (_, aliases) in entries.items()
    }
    choices = "|".join(f"(?P<{token}>{pattern.pattern})" for token, (_, pattern) in fields.items())
    # Non-greedy, so that a whole alias (headersize) takes precedence over a container and a shorter one (header, size).
    return _AliasTable(re.compile(f"{'' if is_per_section else _CONTAINERS + '?'}(?:{choices})"), fields)


@cache
def get_field_titles() -> dict[str, str]:
    """Return the report title of each field, by canonical name."""
    return {token: title for entries in _load_field_definitions().values() for token, (title, _) in entries.items()}


def parse_field(name: str) -> Feature | None:
    """Return the field that the column `name` denotes, or None."""
    if len(name) > _MAX_NAME_LENGTH:
        return None
    if section := _BARE_SECTION.fullmatch(name.strip()):
        return Feature(name, Family.SECTION, token="section_field", detail=section[1])
    field, _, value = name.partition("=")  # one-hot columns: Machine=I386
    normalised = normalise_name(field)
    if parsed := _compile_alias_table(False).match_name(
        _CLAMP_FLAGS.get(normalised, normalised)
    ) or _match_affixed_name(normalised):
        family, token, detail = parsed
        return Feature(name, family, token=token, detail=value or detail)
    if section := _SECTION.fullmatch(normalised):
        if parsed := _compile_alias_table(True).match_name(section["field"]):
            return Feature(
                name, Family.SECTION, token=parsed[1], location=_describe_section(section), detail=value or parsed[2]
            )
        if normalised.startswith("pesection"):
            return Feature(name, Family.SECTION, token=section["field"], location=_describe_section(section))
    prefix, _, rest = field.lower().partition("_")
    if rest and prefix in ("rich", "header", "generic") and not rest.isdigit():
        return Feature(name, Family(prefix), token=rest)
    return None


def _match_affixed_name(normalised: str) -> tuple[Family, str, str] | None:
    """Match a field that is written with a transform (`log_file_size`) or another word for a count."""
    table = _compile_alias_table(False)
    if match := _TRANSFORMED.fullmatch(normalised):
        return table.match_name(match[1] or match[2])
    match = _COUNTED.fullmatch(normalised)
    if not match:
        return None
    noun = match[1] or match[2]
    return table.match_name(f"num{noun}") or table.match_name(f"num{noun}s")


def _describe_section(section: re.Match[str]) -> str:
    if section["number"]:
        return f"section {section['number']}"
    if named := section["named"]:
        return f"section {named.upper() if named.startswith('upx') else '.' + named}"
    return f"{section['end'] or 'entry'} section"
