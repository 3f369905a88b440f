"""Classify one of the tokens that hash into an EMBER bucket."""

from functools import lru_cache

from dehusk.core.feature import Family, Feature
from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.features.ember.hashing import LETTER_SEPARATOR, BlockKind
from dehusk.features.ember.packing import get_packers_by_section
from dehusk.features.windows_api import load_api_catalogue
from dehusk.rules.book import RuleBook
from dehusk.rules.locations import is_runtime_library
from dehusk.schema.findings import FeatureClassification

IMPORT_BLOCK_KINDS = (BlockKind.FUNCTIONS, BlockKind.LIBRARIES)
_PACKER_SECTION = FeatureClassification.from_concept(
    Concept.PACKING, Grade.INFERRED, "It is a packer's mark on a section."
)
_UNKNOWN_LIBRARY = FeatureClassification.from_concept(
    Concept.UNKNOWN, Grade.NONE, "It belongs to a library that the rules do not know."
)
_PACKER_ENTRY_FLAGS = ("MEM_WRITE", "CNT_UNINITIALIZED_DATA")


@lru_cache(1 << 15)
def classify_token(block_kind: BlockKind, token: str, rules: RuleBook) -> FeatureClassification | None:
    """Classify `token`, which is hashed into a block of `block_kind`.

    Returns None if the classification of the whole block applies, as it does to a tool in a Rich header.
    """
    match block_kind:
        case BlockKind.FUNCTIONS:
            return _classify_import(token, rules)
        case BlockKind.LIBRARIES:
            return rules.judge(Feature(token, Family.DLL, token=token))
        case BlockKind.ENTRY_FLAGS:
            return _PACKER_SECTION if token in _PACKER_ENTRY_FLAGS else None
        case BlockKind.SECTION_FLAGS:
            is_packer_section = token.rpartition(":")[0] in get_packers_by_section() or token == ".text:MEM_WRITE"
            return _PACKER_SECTION if is_packer_section else None
        case BlockKind.SECTION_ENTROPY if token.lower() == ".rsrc":
            return rules.judge(Feature(token, Family.RESOURCE, token="resource_entropy"))
        case BlockKind.SECTION_SIZE | BlockKind.SECTION_VIRTUAL_SIZE | BlockKind.SECTION_ENTROPY | BlockKind.ENTRY_NAME:
            section_name = token.rpartition(LETTER_SEPARATOR)[2].lower()
            return _PACKER_SECTION if section_name in get_packers_by_section() else None
    return None


def _classify_import(token: str, rules: RuleBook) -> FeatureClassification:
    """`token` is "library:function"."""
    dll_name, function_name = token.partition(":")[0], token.rpartition(":")[2].lower()
    library = classify_token(BlockKind.LIBRARIES, dll_name, rules)  # which is cached
    assert library
    if function_name.startswith("ordinal"):
        return library
    if function_name.startswith("?") and library.grade is Grade.NONE:
        return _UNKNOWN_LIBRARY  # every C++ library has mangled names, not only the runtime
    function = rules.judge(Feature(token, Family.IMPORT, token=function_name))
    is_certain_behaviour = function.verdict is Verdict.BEHAVIOUR and (
        function.bears_on_security or function_name in load_api_catalogue()
    )
    if is_runtime_library(library) and not is_certain_behaviour:
        return library
    if function.grade is Grade.NONE and library.verdict is Verdict.BEHAVIOUR:
        return FeatureClassification.from_shares(
            library.concept_shares, library.grade, library.reason, bears_on_security=False
        )
    return function
