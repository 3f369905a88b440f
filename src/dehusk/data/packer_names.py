"""Classification of the text in a packer column. A value means packed only if it names a packer."""

import re
from collections.abc import Iterable
from functools import cache

from dehusk.core.dataset import UNKNOWN
from dehusk.core.toml_files import read_packaged_toml

MAX_SHORT_NAME_LENGTH = 4  # a name this short could begin an unrelated word

_EMPTY_LIST = re.compile(r"[\[({]\s*[\])}]")
_NEGATION = re.compile(r"\W*(?:no|not|non|none|nothing|never|without)(?![a-z])")
_NO_PACKER = re.compile(
    r"(?<![a-z])(?:un(?:packed|protected|compressed|detected)"
    r"|(?:no|not|non|none|nothing|without)[\W_]*(?:a[\W_]+|known[\W_]+)?"
    r"(?:pack|protect|compress|detect|found|match|identified|signature))"
)


def classify_packer_name(text: str) -> int:
    """Return 1 if `text` names a packer, 0 if it reports none or names only a toolchain, and otherwise UNKNOWN."""
    text = text.strip().lower()
    if _EMPTY_LIST.fullmatch(text) or _NO_PACKER.search(text):
        return 0
    if _NEGATION.match(text):  # "not scanned", "not a PE file", "not UPX"
        return UNKNOWN
    unreliable, packers, toolchains = _compile_patterns()
    text = unreliable.sub(" ", text)
    return 1 if packers.search(text) else 0 if toolchains.search(text) else UNKNOWN


@cache
def _compile_patterns() -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    names = read_packaged_toml("data/packer_names.toml")
    return (
        re.compile(_build_pattern(names["unreliable"])),
        re.compile("|".join([_build_pattern(names["packers"]), *names["packer_stems"]])),
        re.compile(_build_pattern(names["toolchains"])),
    )


def _build_pattern(names: Iterable[str]) -> str:
    """Match any of `names` at the start of a word. A short name must also end the word, or precede a version."""
    alternatives = (
        r"[\W_]*".join(map(re.escape, name.split()))
        + (r"(?=v?\d|[^a-z]|$)" if len(name) <= MAX_SHORT_NAME_LENGTH else "")
        for name in names
    )
    return rf"(?<![a-z])(?:{'|'.join(alternatives)})"
