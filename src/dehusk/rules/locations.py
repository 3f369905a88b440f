"""Classify one hit of a feature from its location in a file."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from dehusk.core.feature import Family, Feature
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.core.text import truncate_text
from dehusk.features.packware.symbols import normalise_dll_name
from dehusk.features.windows_api import load_api_catalogue
from dehusk.pe.regions.clr import NAMES, STRONG_NAME, USER_STRINGS
from dehusk.pe.regions.spans import Region, RegionLabel
from dehusk.rules.book import RuleBook
from dehusk.schema.findings import FeatureClassification


class HitRole(StrEnum):
    """The function of a hit's bytes, in a region with mixed content.

    Each value completes "The hits lie in ...", and is stored as a key of `Observation.roles`.
    """

    PROGRAM_CODE = "the program's own code"
    STARTUP_CODE = "the runtime's start-up code"
    RUNTIME_CODE = "a statically linked runtime"
    LIBRARY_CODE = "library code that recurs in unrelated benign files"
    CONTAINER_STUB = "the stub of an installer or bundler"
    POSSIBLE_RUNTIME_CODE = "code that may be the runtime's"
    STACK_FRAME = "function prologues and epilogues"
    THUNK = "the linker's jump thunks"
    POSSIBLY_PACKED_CODE = "code of files that may be packed"
    DATA_AS_CODE = "data that only decodes as code"
    CODE_PADDING = "filler between instructions"
    ADDRESS_OPERAND = "the addresses inside instructions"
    NUMBER_TABLE = "tables of addresses or small numbers"
    READABLE_STRING = "readable text"
    UNREADABLE_STRING = "strings that are not words"
    PROGRAM_IMPORT = "imports that the program's own code calls"
    STARTUP_IMPORT = "imports that only start-up code calls"
    RUNTIME_IMPORT = "imports that only a linked runtime calls"
    LIBRARY_IMPORT = "imports that only recurring library code calls"
    POSSIBLE_RUNTIME_IMPORT = "imports called by code that may be the runtime's"
    UNCALLED_IMPORT = "imports for which no call was found"
    STUB_IMPORT = "imports listed by a packer's stub"
    PACKED_PAYLOAD = "a packer's compressed payload"
    PAYLOAD_IMPORT = "the imports that a packer keeps for its payload"


class HitContext(NamedTuple):
    """The properties of one hit that determine its classification."""

    location: RegionLabel
    role: HitRole | None = None
    text: str = ""  # the whole string, or the name of the imported function, that contains the hit
    library: str = ""  # the DLL of an import

    @property
    def description(self) -> str:
        """The noun phrase for this context, which is a key of `Observation.roles`."""
        if self.role is None or (self.role in _STRING_ROLES and not is_free_form(self.location)):
            template = _REGION_DESCRIPTIONS.get(self.location.region, "the {}")
            return template.format(self.location.detail or self.location.region)
        return str(self.role)

    @property
    def is_inconclusive(self) -> bool:
        """Compressed data matches short patterns by chance, and the calls in a packed payload are not visible."""
        return self.location.region is Region.COMPRESSED or self.role is HitRole.PAYLOAD_IMPORT


class HitClassification(NamedTuple):
    concept_shares: Mapping[Concept, float]  # sums to 1
    bears_on_security: bool = False


REGION_CONCEPTS = {
    Concept.CERTIFICATE: (Region.CERTIFICATE,),
    Concept.TOOLCHAIN: (Region.DOS_HEADER, Region.DOS_STUB, Region.RICH_HEADER, Region.DEBUG, Region.COFF_SYMBOLS),
    Concept.PACKING: (Region.STUB, Region.PACKER_HEADER, Region.PACKER_SECTION_ENTRY),
    Concept.METADATA: (Region.HEADERS, Region.SECTION_TABLE, Region.TLS, Region.LOAD_CONFIG),
    Concept.LAYOUT: (
        *(Region.PADDING, Region.RELOCATIONS, Region.EXCEPTIONS, Region.IMPORTS, Region.EXPORTS),
        *(Region.RESOURCE_TREE, Region.RESOURCE, Region.CLR_METADATA),
    ),
}
DETAIL_CONCEPTS = {
    Concept.CERTIFICATE: (STRONG_NAME,),
    Concept.TEXT: ("version", "manifest", "dialog", "menu", "type library", "language configuration"),
}
ROLE_CONCEPTS = {
    Concept.CODE: (HitRole.PROGRAM_CODE,),
    Concept.TOOLCHAIN: (
        HitRole.STARTUP_CODE,
        HitRole.STACK_FRAME,
        HitRole.THUNK,
        HitRole.STARTUP_IMPORT,
        HitRole.RUNTIME_CODE,
        HitRole.RUNTIME_IMPORT,
        HitRole.LIBRARY_CODE,
        HitRole.LIBRARY_IMPORT,
    ),
    Concept.PACKING: (HitRole.STUB_IMPORT, HitRole.PACKED_PAYLOAD, HitRole.CONTAINER_STUB),
    Concept.LAYOUT: (HitRole.DATA_AS_CODE, HitRole.CODE_PADDING, HitRole.ADDRESS_OPERAND, HitRole.NUMBER_TABLE),
}
# Locations with arbitrary content, where the content and not the location determines the concept.
FREE_FORM_REGIONS = {Region.DATA, Region.CODE, Region.MANAGED_CODE, Region.OVERLAY}
FREE_FORM_DETAILS = {"raw data", "managed", "other", "HTML", "string table", "message table", USER_STRINGS, NAMES}
_TEXT_DETAILS = {"HTML", "string table", "message table", USER_STRINGS, NAMES}

MIN_UNREADABLE_STRING_LENGTH = 8  # a shorter string, such as QQSV, can match an opcode rule by chance
_STRING_ROLES = (HitRole.READABLE_STRING, HitRole.UNREADABLE_STRING)
_REGION_DESCRIPTIONS = {
    Region.CERTIFICATE: "the signature",
    Region.RESOURCE: "{} resources",
    Region.CLR_METADATA: "the CLR metadata ({})",
    Region.DATA: "other data",
    Region.PADDING: "padding",
    Region.COMPRESSED: "compressed data",
}
_CONCEPTS_BY_KEY = {
    key: concept
    for table in (REGION_CONCEPTS, DETAIL_CONCEPTS, ROLE_CONCEPTS)
    for concept, keys in table.items()
    for key in keys
}


def classify_hit(context: HitContext, rules: RuleBook) -> HitClassification:
    """Classify a hit by its location and role. `rules` classifies the string or import that contains it."""
    location, role = context.location, context.role
    if role in (HitRole.PROGRAM_IMPORT, HitRole.POSSIBLE_RUNTIME_IMPORT, HitRole.UNCALLED_IMPORT):
        return _classify_import_hit(context, rules)
    if role in _STRING_ROLES and is_free_form(location):
        return _classify_string_hit(context, rules)
    if role in _STRING_ROLES and location.region in (Region.EXPORTS, Region.RESOURCE_TREE):
        return _assign_concept(Concept.TEXT)  # the names in these structures, as opposed to their numeric fields
    if role is not None and role not in _STRING_ROLES:
        return _assign_concept(_CONCEPTS_BY_KEY.get(role, Concept.UNKNOWN))
    if is_free_form(location):
        return _assign_concept(Concept.TEXT if location.detail in _TEXT_DETAILS else Concept.UNKNOWN)
    detail_concept = _CONCEPTS_BY_KEY.get(location.detail)
    return _assign_concept(detail_concept or _CONCEPTS_BY_KEY.get(location.region, Concept.UNKNOWN))


def is_free_form(location: RegionLabel) -> bool:
    """Whether `location` holds arbitrary content, so that the content determines the concept."""
    return location.region in FREE_FORM_REGIONS or location.detail in FREE_FORM_DETAILS


def is_runtime_library(library: FeatureClassification) -> bool:
    """Whether the classification `library` of a DLL also holds for its functions, unlike that of a framework."""
    return library.concept_shares.get(Concept.TOOLCHAIN) == 1


def _assign_concept(concept: Concept, bears_on_security: bool = False) -> HitClassification:
    return HitClassification({concept: 1.0}, bears_on_security)


def _apply_rules(rules: RuleBook, family: Family, *, payload: bytes = b"", token: str = "") -> FeatureClassification:
    return rules.judge(Feature(truncate_text(token or payload.decode()), family, payload, token=token))


def _classify_string_hit(context: HitContext, rules: RuleBook) -> HitClassification:
    """A string in a free-form location can name an action or belong to a runtime, but is never a certificate."""
    classification = _apply_rules(rules, Family.STRING, payload=context.text.encode())
    allowed_concepts = {Concept.INDICATOR, Concept.API}
    if context.role is HitRole.READABLE_STRING or len(context.text) >= MIN_UNREADABLE_STRING_LENGTH:
        allowed_concepts |= {Concept.TOOLCHAIN, Concept.PACKING}
    shares = {concept: share for concept, share in classification.concept_shares.items() if concept in allowed_concepts}
    text_share = max(0.0, 1 - sum(shares.values()))
    return HitClassification(shares | {Concept.TEXT: text_share}, bool(classification.bears_on_security))


def _classify_import_hit(context: HitContext, rules: RuleBook) -> HitClassification:
    library = _apply_rules(rules, Family.DLL, token=normalise_dll_name(context.library))
    function = _apply_rules(rules, Family.IMPORT, token=context.text.lower()) if context.text else library
    if function.verdict is Verdict.BEHAVIOUR and context.role is HitRole.PROGRAM_IMPORT:
        return _assign_concept(Concept.API, bool(function.bears_on_security))
    # The compiler inserts calls to its runtime (memcpy, __vbaStrCat) throughout the program's code.
    api = load_api_catalogue().get(context.text.lower())
    is_system_function = api is not None and not api.group.startswith("c_")
    if is_runtime_library(library) or (function.concept is Concept.TOOLCHAIN and not is_system_function):
        return _assign_concept(Concept.TOOLCHAIN)
    # A framework's macros and inline functions also insert calls, so its unrecognised functions stay unknown.
    if context.role is HitRole.PROGRAM_IMPORT and library.concept is not Concept.TOOLCHAIN:
        return _assign_concept(Concept.API, bool(function.bears_on_security))
    return _assign_concept(Concept.TOOLCHAIN if function.concept is Concept.TOOLCHAIN else Concept.UNKNOWN)
