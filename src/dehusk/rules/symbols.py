"""Recover the qualified name from a mangled C++ symbol, without its parameter types."""

import re
from functools import lru_cache

_MSVC_FREE_OPERATOR = re.compile(r"\?\?_?\w@")
_MSVC_SYMBOL = re.compile(r"\?(?:\?\$|(?P<special>\?_?\w)|(?=\w))(?P<scopes>.*?)@@")
_MSVC_TEMPLATE = re.compile(r"\?\$(\w+)@.*")
_ITANIUM_PREFIX = re.compile(r"__?z(?P<special>t[vis])?(?P<nested>nk?)?(?=[1-9])")
_ITANIUM_LENGTH = re.compile(r"[1-9]\d{0,2}")


@lru_cache(1)  # consecutive rules match the same symbol
def demangle_name(symbol: str) -> str:
    """Return the lower-cased MSVC or Itanium `symbol` as "scope::name", or unchanged if it is not mangled.

    A constructor, destructor, member operator or virtual table gives "scope::". Template arguments end the name.
    """
    if _MSVC_FREE_OPERATOR.match(symbol):
        return "operator"
    if match := _MSVC_SYMBOL.match(symbol):
        scopes = _MSVC_TEMPLATE.sub(r"\1", match["scopes"]).split("@")
        return "::".join(reversed(scopes)) + ("::" if match["special"] else "")
    if not (match := _ITANIUM_PREFIX.match(symbol)):
        return symbol
    names: list[str] = []
    offset = match.end()
    while (length := _ITANIUM_LENGTH.match(symbol, offset)) and (match["nested"] or not names):
        offset = length.end() + int(length[0])
        names.append(symbol[length.end() : offset])
    is_special = match["special"] or (match["nested"] and not symbol.startswith("e", offset))
    return "::".join(names) + ("::" if is_special else "")
