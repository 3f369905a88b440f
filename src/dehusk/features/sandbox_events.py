"""Column names that other authors give to sandbox events: `REG:READ:key`, `file_written_x`, `num_dropped_files`.

They parse to the tokens of `report_columns`, so that one set of rules classifies both.
"""

import re

from dehusk.core.feature import Family, Feature
from dehusk.features.report_columns import CAPE_KINDS, is_detection_label

# Canonical name: pattern over its lower-cased aliases.
_OBJECTS = {
    "key": r"reg(?:istry)?(?:[ _]?(?:keys?|values?))?|keys?",
    "file": r"files?(?:[ _]?(?:ext(?:ensions?)?|system))?",
    "directory": r"dirs?|director(?:y|ies)|folders?",
    "dropped_file": r"drop(?:s|ped)?(?:[ _]?files?)?",
    "library": r"dlls?|modules?|librar(?:y|ies)",
    "process": r"proc(?:ess(?:es)?)?|threads?",
    "command": r"cmd(?:line)?|commands?(?:[ _]?lines?)?",
    "service": r"services?",
    "mutex": r"mutex(?:es)?|mutants?",
    "network": r"net(?:work)?|dns|domains?|hosts?|ips?|urls?|https?|tcp|udp|icmp|smtp|irc|ports?",
    "signature": r"sig(?:natures?)?",
    "system": r"system|guid|wmi",
}
_ACTIONS = {
    "read": r"reads?|open(?:s|ed)?|quer(?:y|ies|ied)|exists|enumerated|accessed|failed",
    "written": r"writ(?:e|es|ten)|(?:re)?creat(?:e|ed|es|ions?)|modif(?:y|ied|ications?)|added|moved|copied|renamed",
    "deleted": r"delet(?:e|ed|es|ions?)|removed",
    "used": r"loaded|dropped|started|spawned|executed|injected|terminated|killed|resolve[ds]|connect(?:ed|s|ions?)"
    r"|contacted|requests?|lookups?|downloaded|monitored|operations?|ops|events?|activit(?:y|ies)",
}
_OBJECT, _ACTION = (
    "|".join(f"(?P<{name}>{aliases})" for name, aliases in table.items()) for table in (_OBJECTS, _ACTIONS)
)
_SOURCE = r"(?:(?:cuckoo|cape|sandbox|dynamic|dyn|behaviou?r(?:al)?|summary)[ _.:-]+){0,2}"
_COUNT_PREFIX = r"(?:(?:n|nb|no|num|number|count|total|has|unique)(?:[ _.-]?of)?[ _.-]?)?"
_COUNT_SUFFIX = r"(?:[ _.-]?(?:count|cnt|total|num))?"
# A colon after the object marks an event. With any other separator, only an action distinguishes it from `file_name`.
_COLON_EVENT = re.compile(rf"{_SOURCE}(?:{_OBJECT}) ?:+(?:(?:{_ACTION}):+)?(?P<value>.+)", re.DOTALL)
_ACTION_EVENT = re.compile(
    rf"{_SOURCE}{_COUNT_PREFIX}(?:{_OBJECT})[ _.-]?(?:{_ACTION}){_COUNT_SUFFIX}(?:[ _.:=|-]+(?P<value>.+))?", re.DOTALL
)
_INVERTED_EVENT = re.compile(
    rf"{_SOURCE}{_COUNT_PREFIX}(?:{_ACTION})[ _.-]?(?:{_OBJECT}){_COUNT_SUFFIX}(?:[:=](?P<value>.+))?", re.DOTALL
)
_NON_EVENT_VALUE = re.compile(r"at|on|by|date|time|timestamp|year|dll")  # file_created_at, fileopen.dll
# Volatility's plugins, by which tables of memory images name their columns.
_MEMORY_PLUGIN = re.compile(r"(pslist|dlllist|handles|ldrmodules|malfind|psxview|modules|svcscan|callbacks)\.\w+")
_CALL_TOTAL = re.compile(rf"{_SOURCE}{_COUNT_PREFIX}(?:api[ _]?calls|sys(?:tem)?[ _]?calls|mutexes){_COUNT_SUFFIX}")
# An object alone, or one of the categories into which Cuckoo and CAPE sort calls.
_CATEGORY_TOTAL = re.compile(
    rf"{_SOURCE}{_COUNT_PREFIX}(?:{_OBJECT}|crypto|synchroni[sz]ation|threading|hooking|device|browser|netapi|ole|misc|ui"
    rf"|exception|resource|socket|windows){_COUNT_SUFFIX}"
)


def parse_prefixed_event(name: str) -> Feature | None:
    """Return the event that `name` denotes in the form `OBJECT:ACTION:value` or `OBJECT:value`, or None."""
    match = _COLON_EVENT.fullmatch(name.strip().lower())
    if match and match["library"] and not _get_group_name(match, _ACTIONS):
        return None  # `dll:user32.dll` is an import
    return match and _create_event(name, match)


def parse_worded_event(name: str) -> Feature | None:
    """Return the event or count of events that `name` denotes with an object and an action in either order, or None."""
    lowered = name.strip().lower()
    if match := _ACTION_EVENT.fullmatch(lowered) or _INVERTED_EVENT.fullmatch(lowered):
        return None if _NON_EVENT_VALUE.fullmatch(match["value"] or "") else _create_event(name, match)
    if _MEMORY_PLUGIN.fullmatch(lowered) or _CALL_TOTAL.fullmatch(lowered):
        return _create_summary(name, lowered)
    return None


def parse_category_total(name: str) -> Feature | None:
    """Return `name`, such as `registry` or `tcp_count`, as a total of events. Only valid in a table of traced calls."""
    match = _CATEGORY_TOTAL.fullmatch(name.strip().lower())
    # A count of signatures includes antivirus verdicts, and a list of DLLs may be the import table.
    return _create_summary(name, match[0]) if match and not (match["signature"] or match["library"]) else None


def _create_summary(name: str, lowered: str) -> Feature:
    return Feature(name, Family.SANDBOX, token=f"cape_summary:{lowered}", location="sandbox summary", detail=lowered)


def create_call_event(name: str, function: str) -> Feature:
    """Return the column `name` as a traced call of the lower-cased `function`."""
    return Feature(name, Family.SANDBOX, token=f"cape_api:{function}", location=CAPE_KINDS["api"], detail=function)


def _create_event(name: str, match: re.Match[str]) -> Feature:
    kind = "_".join(filter(None, (_get_group_name(match, _OBJECTS), _get_group_name(match, _ACTIONS))))
    kind = {"service_written": "service_created"}.get(kind, kind)
    token = f"cape_{kind}:{match['value'] or ''}"
    if is_detection_label(token):
        return Feature(name, Family.BOOKKEEPING, token="antivirus")
    location = CAPE_KINDS["signature"] if kind == "signature" else "sandbox event"
    return Feature(
        name,
        Family.SANDBOX,
        token=token,
        location=location,
        detail=match["value"] if kind == "signature" else name.strip(),
    )


def _get_group_name(match: re.Match[str], table: dict[str, str]) -> str | None:
    return next((name for name in table if match[name]), None)
