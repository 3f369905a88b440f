"""Column names that denote a function or a DLL: `GetDC`, `has_createprocess`, `kernel32!Sleep`, `API:NtClose`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dehusk.features.windows_api import is_api_column, is_api_like_name, load_api_catalogue, load_library_names

MAX_NAME_LENGTH = 300
MIN_NATIVE_CALLS, MIN_NATIVE_SHARE = 3, 0.1  # of a table's functions, from which they are taken to be traced

_LIBRARY = r"[^:=]{1,120}?\.(?:dll|drv|ocx|sys|exe|bpl|cpl)"
_IMPORT_WORDS = r"imp|imports?|imported|iat|static"
_TRACE_WORDS = r"api_?stats|api_?calls?|sys_?calls?|cuckoo|cape|sandbox|dynamic|dyn|traced?"
_NEUTRAL_WORDS = (
    r"has|uses?|calls?|called|apis?|win_?api|win32|func|functions?|fn|num|n|count|freq|tfidf|dlls?|libs?|library"
)
_PREFIX = re.compile(
    rf"(?!api-ms-)(?:(?P<imported>{_IMPORT_WORDS})|(?P<traced>{_TRACE_WORDS})|{_NEUTRAL_WORDS})"
    r"(?:[_.]\d+)?(?:::|[_.:= -]) ?"
)
_SUFFIX = re.compile(r"(?:[_. ](?:count|cnt|calls?|called|freq|frequency|present|used|imported|flag)|@\d+|\(\))$")
# Flattened EMBER JSON (USER32.dll_18=GetDC) and qualified names (kernel32.dll:Sleep).
_QUALIFIED = re.compile(rf"({_LIBRARY})(?:[_.\[]\d+\]?)?(?:[=:!._/ -]+([a-z_?@][\w?@$]*))?")
_STEM_QUALIFIED = re.compile(r"(ws2_32|[a-z0-9]+)(?:_dll)?(?:::|[_.:!-])(.+)")
_SEQUENCE_SEPARATORS = re.compile(r"""[\s_,;|+>()\[\]'"-]+""")
_RUNTIME_SYMBOL = re.compile(
    r"__vba\w+|_adj_f\w+|event_sink_\w+|\?[?\w$]+@[\w?$@]*|_z[nst]\w{6,}|dllfunctioncall|(?:meth|proc)callengine|thunrtmain"
)
# In a table of functions: the forms of runtimes' functions, and an import by ordinal.
_POSSIBLE_SYMBOL = re.compile(r"_{1,3}[a-z]\w+|rtc[a-z]{3,}|zombie_\w+|@\w+@[\w@$]+|ord(?:inal)?[_ (#]?\d+\)?")
_BYTES_LITERAL = re.compile(r"""b(['"])(.+)\1""")  # pefile's names, written with str()
# Hooks of Cuckoo and CAPE that are COM methods, internal functions or pseudo-calls, and so cannot be imports.
_HOOK_ONLY = re.compile(
    r"__(?:exception|anomaly|process|missing|exploit|action|guardrw)__|iwbemservices_\w+|vbe6_\w+|pdf_\w+|ssl_(?:read|write)"
    r"|c(?:document|element|window|olescript|scriptelement|iframeelement|imgelement|hyperlink)_\w+|prf|ssl3generatekeymaterial"
    r"|activexobjectfncobj_construct|rtldispatchexception|jseval"
)
# Nearly every import table has some of these, and sandboxes hook none of them or their native function instead.
_UNTRACED = frozenset(
    {"getlasterror", "getprocaddress", "getmodulehandlea", "getmodulehandlew", "heapalloc", "closehandle"}
)
_NATIVE = re.compile(r"(?:nt|ldr)[a-z]{4}")
_WORD_LIKE_STEM = re.compile(r"[a-z]{1,4}|version|cabinet|quartz|query|sensapi|traffic|\w*services")


class FunctionName(NamedTuple):
    function: str  # lower-cased; empty for a DLL; joined by spaces for a sequence of calls
    library: str = ""
    is_traced: bool | None = None  # None unless the name alone decides between a traced call and an import
    prefers_trace: bool = False  # the default where the table does not decide either


def parse_function_name(name: str, allow_ambiguous: bool = False) -> FunctionName | None:
    """Return the function or DLL that the column `name` denotes, or None.

    With `allow_ambiguous`, for a table of functions, it also accepts English words such as `time` that are functions,
    and uncatalogued names that are worded as Windows functions are.
    """
    text = name.strip().lower()
    if len(text) > MAX_NAME_LENGTH:
        return None
    if literal := _BYTES_LITERAL.fullmatch(text):
        text = literal[2]
    is_traced, has_api_label = None, text.startswith("api:")
    while not (parsed := _parse_unprefixed(text, allow_ambiguous or is_traced is not None)):
        if not (prefix := _PREFIX.match(text)):
            # An explicit label vouches for a function outside the catalogue.
            is_labelled = has_api_label or (is_traced is False and "=" in name) or name.lower().startswith("api=")
            if not (is_labelled and text):
                return None
            parsed = FunctionName(text)
            break
        is_traced = False if prefix["imported"] else True if prefix["traced"] else is_traced
        text = text[prefix.end() :]
    return parsed._replace(is_traced=parsed.is_traced if is_traced is None else is_traced, prefers_trace=has_api_label)


def detect_traced_calls(functions: Sequence[FunctionName], has_sandbox_events: bool) -> bool | None:
    """Return whether a table's `functions` are calls that a sandbox traced, rather than imports; None if unclear."""
    names = {function.function for function in functions if function.is_traced is None}
    if len(names & _UNTRACED) >= 2:
        return False
    native_count = sum(_NATIVE.match(name) is not None for name in names)
    has_hooks = any(_HOOK_ONLY.fullmatch(function.function) for function in functions)
    is_native = native_count >= max(MIN_NATIVE_CALLS, MIN_NATIVE_SHARE * len(names))
    return True if has_hooks or has_sandbox_events or is_native else None


def _parse_unprefixed(text: str, allow_ambiguous: bool) -> FunctionName | None:
    if _HOOK_ONLY.fullmatch(text) and (allow_ambiguous or "_" in text):
        return FunctionName(text, is_traced=True)
    for candidate in text, _SUFFIX.sub("", text):
        if _is_function(candidate, allow_ambiguous):
            return FunctionName(candidate)
        if library := _resolve_library_stem(candidate.removesuffix("_dll"), is_certain=candidate.endswith("_dll")):
            return FunctionName("", library)
    if "." in text and not _PREFIX.match(text) and (match := _QUALIFIED.fullmatch(text)):
        return FunctionName(match[2] or "", match[1])
    if (match := _STEM_QUALIFIED.fullmatch(text)) and (library := _resolve_library_stem(match[1], is_certain=False)):
        return FunctionName(match[2], library) if _is_function(match[2], allow_ambiguous=True) else None
    calls = list(filter(None, _SEQUENCE_SEPARATORS.split(text)))
    if calls and all(map(is_api_column, calls)) and any(len(call) > 8 for call in calls):
        return FunctionName(" ".join(calls), is_traced=len(calls) > 1 or None)  # only a trace has an order
    return None


def _is_function(text: str, allow_ambiguous: bool) -> bool:
    if is_api_column(text) or _RUNTIME_SYMBOL.fullmatch(text):
        return True
    return allow_ambiguous and (
        text in load_api_catalogue() or _POSSIBLE_SYMBOL.fullmatch(text) is not None or is_api_like_name(text)
    )


def _resolve_library_stem(stem: str, is_certain: bool) -> str | None:
    """Return the system DLL named `stem`. Unless `is_certain`, a stem such as `version` is taken to be a word."""
    is_library = f"{stem}.dll" in load_library_names() and (is_certain or not _WORD_LIKE_STEM.fullmatch(stem))
    return f"{stem}.dll" if is_library else None
