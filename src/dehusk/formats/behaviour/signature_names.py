"""Decide from a CAPE signature's name and metadata whether it describes behaviour or may identify a malware family."""

import re
from collections.abc import Iterable
from functools import cache

from dehusk.core.toml_files import read_packaged_toml
from dehusk.features.report_columns import is_detection_label

# Many signatures are named after a family without declaring it, so only those named after an action or trait are kept.
ACTION_SIGNATURE_PATTERN = re.compile(
    r"(?:anti(?:analysis|av|dbg|debug|emu|sandbox|vm)|injection|persistence|stealth|network|recon|infostealer|browser"
    r"|process|powershell|cmdline|script|wmi|dll|driver|disables?|bypass|credential|privilege|exploit|http|dead"
    r"|(?:access|add|check|clear|create|delete|drop|enumerate|execute|install|load|mimic|read|remove|stop|terminate"
    r"|use|write)e?s?|cop(?:y|ies)|modif(?:y|ies)|quer(?:y|ies)|dropper|dynamic|language|mountpoint|mouse"
    r"|registry|resumethread|suspicious|uac|encrypted|exec|hardware|per|sniffer|spreading|multiple|interprocess"
    r"|(?:allocate|bypasse|capture|debug|detect|download|dump|escalate|register)[sd]?|dllload|takeownership"
    r"|amsi|anomalous|apc|api|bcdedit|cng|critical|decoy|dep|direct|exception|ipc|lsass|malformed|physical|potential"
    r"|pendingfilerenameoperations|regsvr32|section|thread|unbacked|wm"
    r"|ransomware_attribute_stripping"
    r"|static|pe|packer|origin|contains|invalid|unpacker|compression|dotnet|nsis|cape_(?:extracted_content|unpacked_pe)"
    r")(?:_|$)"
)
DETECTION_CATEGORIES = {"antivirus", "malware", "trojan", "rat", "banker", "bot", "worm", "virus", "adware", "apt"}


def is_possible_detection(column_name: str, has_families: bool, categories: Iterable[object]) -> bool:
    """Return whether the signature of the column `cape_signature:NAME` may restate a verdict on the sample.

    `has_families` and `categories` are the signature's metadata in one report. They are ignored for a name that
    consists only of generic words, because signatures such as `ransomware_files` add families when they match.
    """
    if is_detection_label(column_name):
        return True
    name = column_name.partition(":")[2]
    if _is_generic_name(name):
        return False
    has_detection_category = not DETECTION_CATEGORIES.isdisjoint(str(category).lower() for category in categories)
    return has_families or has_detection_category or not ACTION_SIGNATURE_PATTERN.match(name)


def _is_generic_name(name: str) -> bool:
    words = re.findall(r"[^\W_]+", name)
    return len(words) > 0 and all(map(_is_generic_word, words))


def _is_generic_word(word: str) -> bool:
    """Return whether `word` is a generic word, its plural, or up to three joined, as in `filemodifications`."""
    return _compile_word_pattern().fullmatch(word) is not None


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    groups = read_packaged_toml("formats/behaviour/signature_words.toml").values()
    words = sorted({word for group in groups for word in group.split()})
    # Joining is limited to longer words, because short ones would spell family names by chance.
    joinable = "|".join(word for word in words if len(word) >= 4)
    return re.compile(rf"(?:{'|'.join(words)}|(?:{joinable}){{2,3}})(?:e?s)?")
