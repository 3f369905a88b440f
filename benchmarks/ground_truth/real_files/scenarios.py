"""The scenarios: which factor gives the labels, which columns the model may read, and the expected answer."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from corpus import Part

FEATURE_SETS = ("packware", "ember3")
BEHAVIOUR_CONCEPTS = {"api", "indicator"}
EMBER_IMPORTS = r"ember3_import_\w+_bucket_\d+"


@dataclass(frozen=True)
class Scenario:
    name: str
    label: str  # an expression over the factors, for DataFrame.eval
    concepts: frozenset[str]  # any of these is a correct leading concept
    columns: dict[str, str] | None = None  # by feature set, a pattern of the columns that the model may read
    # "mixed" has either copy of each program, "paired" both, and "rarely packed" a few packed ones.
    population: Literal["unpacked", "mixed", "paired", "rarely packed"] = "unpacked"
    feature_sets: tuple[str, ...] = FEATURE_SETS
    scale: Literal["probability", "margin", "odds"] = "probability"
    flag_bytes: Callable[[bytes], bool] | None = None  # replaces the trained model

    @property
    def conclusion(self) -> str:
        return "behaviour" if self.concepts <= BEHAVIOUR_CONCEPTS else "artifact"

    @property
    def gate(self) -> str:
        """The outcome at a limit of 0.5. No mixture has a true share between 0.3 and 0.7."""
        return "within" if self.conclusion == "behaviour" else "exceeded"


def list_scenarios(part: Part) -> Iterator[Scenario]:
    yield from _list_unrestricted_scenarios()
    restricted = {scenario.name: scenario for scenario in _list_restricted_scenarios(part)}
    yield from restricted.values()
    for name in ("import only", "rare import", "entropy only", "rare packing"):
        for scale in ("margin", "odds"):
            yield replace(restricted[name], name=f"{name}, as {scale}", scale=scale)
    yield from _list_byte_scenarios(part)


def _define_scenario(name: str, label: str, concepts: str, *args, **options) -> Scenario:
    return Scenario(name, label, frozenset(concepts.split()), *args, **options)


def _list_unrestricted_scenarios() -> Iterator[Scenario]:
    """The model may read every column, and the labels determine what it learns."""
    yield _define_scenario("signed", "signed", "certificate")
    yield _define_scenario("packed", "packed", "packing", population="mixed")
    yield _define_scenario("packed pairs", "packed", "packing", population="paired")
    yield _define_scenario("compiler", "mingw", "toolchain metadata layout")  # a compiler determines all three
    yield _define_scenario("header", "old_header", "metadata", feature_sets=("ember3",))
    yield _define_scenario("import", "`import`", "api")
    yield _define_scenario("indicator", "indicator", "indicator", feature_sets=("packware",))
    # For `a or (b and c)`, the Shapley share of a is 0.7. With b and c both artifacts or both behaviour, it leads.
    yield _define_scenario("mostly import", "`import` or (signed and old_header)", "api")
    yield _define_scenario(
        "mostly signature", "signed or (`import` and indicator)", "certificate", feature_sets=("packware",)
    )


def _list_restricted_scenarios(part: Part) -> Iterator[Scenario]:
    """The model may read only some columns, so other columns are proxies at most."""

    def select_import(name: str) -> dict[str, str]:
        return {"packware": f"imp_{name.lower()}", "ember3": EMBER_IMPORTS}

    signature = {"packware": "ngram_.*", "ember3": "ember_directory_security_size"}
    entropy = {"packware": "generic_fileEntropy|pesection_[12]_entropy", "ember3": "ember3_general_entropy"}
    stub = {"packware": "imp_(loadlibrarya|getprocaddress|virtualprotect)", "ember3": EMBER_IMPORTS}
    linker = {"packware": "rich_.*", "ember3": "ember_header_major_linker_version"}
    mingw_imports = {"packware": "imp_(virtualprotect|virtualquery)", "ember3": EMBER_IMPORTS}
    planted = select_import(part.planted_import)
    yield _define_scenario("signature only", "signed", "certificate", signature)
    yield _define_scenario("signature only, pairs", "signed", "certificate", signature, "paired")
    yield _define_scenario("entropy only", "packed", "packing", entropy, "mixed")
    yield _define_scenario("rare packing", "packed", "packing", entropy, "rarely packed")
    yield _define_scenario("stub imports", "packed", "packing", stub, "mixed")
    yield _define_scenario("linker only", "mingw", "toolchain", linker)
    yield _define_scenario("MinGW runtime imports", "mingw", "toolchain", mingw_imports)
    msvc_imports = {"packware": "imp_isdebuggerpresent"}
    yield _define_scenario("MSVC runtime import", "not mingw", "toolchain", msvc_imports, feature_sets=("packware",))
    yield _define_scenario("import only", "`import`", "api", planted)
    yield _define_scenario("import only, pairs", "`import`", "api", planted, "paired")
    yield _define_scenario("rare import", "rare_import", "api", select_import(part.rare_import))
    yield _define_scenario("import that tracks signing", "proxy_import", "api", select_import(part.proxy_import))


def _list_byte_scenarios(part: Part) -> Iterator[Scenario]:
    def search_for(pattern: bytes) -> Callable[[bytes], bool]:
        return lambda content: pattern in content

    version_key, planted_import = "ProductName".encode("utf-16-le"), part.planted_import.encode()
    yield _define_scenario("bytes: version string", "version_info", "text", flag_bytes=search_for(version_key))
    yield _define_scenario("bytes: signature", "signed", "certificate", flag_bytes=_has_pkcs7_signature)
    yield _define_scenario("bytes: import", "`import`", "api", flag_bytes=search_for(planted_import))
    yield _define_scenario(
        "bytes: Rich header", "not mingw", "toolchain", flag_bytes=lambda content: b"Rich" in content[:512]
    )
    yield _define_scenario("bytes: UPX", "packed", "packing", population="mixed", flag_bytes=search_for(b"UPX!"))
    yield _define_scenario("bytes: timestamp", "old_header", "metadata", flag_bytes=_has_old_timestamp)


def _has_pkcs7_signature(content: bytes) -> bool:
    return bytes.fromhex("06092a864886f70d010702") in content  # the OID of PKCS #7 signedData


def _has_old_timestamp(content: bytes) -> bool:
    offset = struct.unpack_from("<I", content, 0x3C)[0] + 8
    return 10**9 < int.from_bytes(content[offset : offset + 4], "little") < 1.5 * 10**9
