"""Locate the C runtime's start-up code from the call graph and the link order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dehusk.pe.call_graph import CallGraph, Function
from dehusk.pe.imports import Import
from dehusk.pe.rich import read_rich_header

# Maps a function name to its group in the Windows API catalogue, or to "" if it is not listed.
type ApiGroupLookup = Callable[[str], str]

ENTRY_OBJECT_BYTES = 0x600  # maximum extent of the entry point's object file, in each direction
MAX_DYNAMIC_GAP, MAX_STATIC_GAP = 0x2000, 0x10000  # maximum bytes between reachable runtime functions
HELPER_MARGIN_BYTES = 0x1000  # runtime helpers that only the program calls are within about this many bytes of the rest
MAX_FUNCTIONS = 600
MAX_HELPER_FUNCTIONS = 24
MIN_START_UP_IMPORTS = 8
MAX_CALLS_BEFORE_MAIN = 3  # from the start-up code's call to `__main` to its call to `main`

START_UP_CALLS = {
    "_initterm", "_initterm_e", "__set_app_type", "_set_app_type", "__getmainargs", "__wgetmainargs", "_amsg_exit",
    "_initialize_onexit_table", "_configure_narrow_argv", "ThunRTMain", "_CorExeMain", "_CorDllMain",
}  # fmt: skip
# The stack cookie is seeded from these; before it existed, start-up code read the command line and created a heap.
START_UP_COMBINATIONS = (
    {"GetSystemTimeAsFileTime", "GetCurrentProcessId", "GetCurrentThreadId", "QueryPerformanceCounter"},
    {"GetCommandLineA", "HeapCreate"},
    {"GetCommandLineW", "HeapCreate"},
)
RUNTIME_GROUPS = ("startup", "stub_", "c_")  # prefixes of group names in the Windows API catalogue


@dataclass(frozen=True)
class RuntimeCode:
    """Ranges of file offsets that are certainly or possibly runtime code."""

    certain: tuple[range, ...] = ()
    possible: tuple[range, ...] = ()
    is_unlocated: bool = False  # the imports show a runtime, but its code was not found
    main: range = range(0)  # the program's `main`, where the layout identifies it
    entry_object: range = range(0)  # the runtime's code before the program, in GCC's layout

    def is_certain(self, offset: int) -> bool:
        return any(offset in span for span in self.certain)

    def is_possible(self, offset: int) -> bool:
        return any(offset in span for span in self.possible)


def find_runtime_code(call_graph: CallGraph, get_api_group: ApiGroupLookup) -> RuntimeCode:
    """Locate the runtime code in `call_graph`: Microsoft's layout if there is a Rich header, otherwise GCC's."""
    image = call_graph.image
    entry_offset = image.rva_to_offset(image.entry_rva) if image.entry_rva else None
    entry_function = None if entry_offset is None else _resolve_entry_function(call_graph, entry_offset)
    if entry_function is not None:
        if read_rich_header(image):
            functions = _collect_microsoft_runtime(call_graph, entry_function, get_api_group)
            if _has_start_up_calls(call_graph, functions):
                return _build_contiguous_ranges(call_graph, entry_function, functions, get_api_group)
        else:
            functions, main = _collect_gcc_runtime(call_graph, entry_function, get_api_group)
            if _has_start_up_calls(call_graph, functions):
                return _build_separate_ranges(call_graph, entry_function, functions, main)
    groups = [get_api_group(entry.name or "") for entry in image.imports]
    return RuntimeCode(is_unlocated=groups.count("startup") >= MIN_START_UP_IMPORTS)


def _resolve_entry_function(call_graph: CallGraph, entry: int) -> Function | None:
    """Return the function at file offset `entry`, following the jump thunk that incremental linking adds."""
    function = call_graph.get_function(entry)
    if function and function.stop - function.start <= 5 and len(function.callees) == 1:
        return call_graph.get_function(function.callees[0])
    return function


def _is_runtime_import(entry: Import, get_api_group: ApiGroupLookup) -> bool:
    name = entry.name or ""
    return name.startswith("_") or name in START_UP_CALLS or get_api_group(name).startswith(RUNTIME_GROUPS)


def _collect_imports(call_graph: CallGraph, function: Function) -> list[Import]:
    """Return the imports that `function` references, directly or through thunks."""
    thunks = [call_graph.get_function(callee) for callee in function.callees]
    return [*function.imports, *(entry for thunk in thunks if thunk and _is_thunk(thunk) for entry in thunk.imports)]


def _is_thunk(function: Function) -> bool:
    return function.stop - function.start <= 12 and len(function.imports) == 1 and not function.callees


def _has_start_up_calls(call_graph: CallGraph, functions: Iterable[Function]) -> bool:
    names = {entry.name for function in functions for entry in _collect_imports(call_graph, function)}
    return not names.isdisjoint(START_UP_CALLS) or any(combination <= names for combination in START_UP_COMBINATIONS)


def _collect_microsoft_runtime(
    call_graph: CallGraph, entry_function: Function, get_api_group: ApiGroupLookup
) -> list[Function]:
    """Collect the runtime functions reachable from `entry_function` in a file from Microsoft's linker.

    The linker places the program before the runtime, so the call to `main` is a backward call. Only the entry point's
    object file calls `main`; backward calls from later parts of a static runtime stay within the runtime.
    """
    found, seen = [entry_function], {entry_function.start}
    pending = dict.fromkeys(entry_function.callees, entry_function.start)
    start, end, is_static = entry_function.start, entry_function.stop, _is_static(call_graph)
    gap = MAX_STATIC_GAP if is_static else MAX_DYNAMIC_GAP
    while len(seen) < MAX_FUNCTIONS:
        lowest = min(
            entry_function.start - ENTRY_OBJECT_BYTES, start - MAX_DYNAMIC_GAP if is_static else entry_function.start
        )
        offset = next((offset for offset in pending if lowest <= offset <= end + gap), None)
        if offset is None:
            break
        may_be_main = pending.pop(offset) <= entry_function.start and offset < entry_function.start
        function = call_graph.get_function(offset)
        if function is None or (
            may_be_main and not _is_entry_helper(call_graph, function, entry_function, get_api_group)
        ):
            continue
        seen.add(offset)
        if _is_thunk(function) or all(is_possible_runtime_import(entry, get_api_group) for entry in function.imports):
            found.append(function)
            start, end = min(start, function.start), max(end, function.stop)
            caller = function.start if function.start >= entry_function.start - ENTRY_OBJECT_BYTES else end
            pending |= {
                callee: max(caller, pending.get(callee, 0)) for callee in function.callees if callee not in seen
            }
    return found


def _is_static(call_graph: CallGraph) -> bool:
    return START_UP_CALLS.isdisjoint(entry.name for entry in call_graph.image.imports)


def is_possible_runtime_import(entry: Import, get_api_group: ApiGroupLookup) -> bool:
    """Return whether a runtime could reference `entry`.

    A static runtime calls much of kernel32, but no other library.
    """
    return _is_runtime_import(entry, get_api_group) or entry.dll.lower().startswith(("kernel32", "api-ms-win-c"))


def _is_entry_helper(
    call_graph: CallGraph, function: Function, entry_function: Function, get_api_group: ApiGroupLookup
) -> bool:
    """Distinguish a runtime helper from a small `main` just before the entry point, which calls no later code."""
    targets = [call_graph.get_function(callee) for callee in function.callees if callee > entry_function.start]
    calls_runtime = any(target and not _is_thunk(target) for target in targets)
    imports = _collect_imports(call_graph, function)
    is_near = function.start >= entry_function.start - ENTRY_OBJECT_BYTES
    return (
        is_near
        and all(_is_runtime_import(entry, get_api_group) for entry in imports)
        and (calls_runtime or _has_start_up_calls(call_graph, [function]))
    )


def _build_contiguous_ranges(
    call_graph: CallGraph, entry_function: Function, functions: list[Function], get_api_group: ApiGroupLookup
) -> RuntimeCode:
    """Merge `functions` into one range, including the gaps, up to the first reference to a non-runtime import."""
    start = min(function.start for function in functions if function.start >= entry_function.start - ENTRY_OBJECT_BYTES)
    stop = max(function.stop for function in functions)
    program_references = call_graph.find_direct_references(
        entry for entry in call_graph.image.imports if not is_possible_runtime_import(entry, get_api_group)
    )
    contiguous = range(start, int(program_references[program_references > entry_function.start].min(initial=stop)))
    separate = [range(function.start, function.stop) for function in functions if function.start not in contiguous]
    # Much of a static runtime is reached only through pointers, or from the program.
    possible_stop = len(call_graph.image.data) if _is_static(call_graph) else stop + HELPER_MARGIN_BYTES
    lowest = min(function.start for function in functions) - HELPER_MARGIN_BYTES
    possible_start = int(program_references[program_references < start].max(initial=lowest)) + 1
    return RuntimeCode((contiguous, *separate), (range(possible_start, possible_stop),))


def _collect_gcc_runtime(
    call_graph: CallGraph, entry_function: Function, get_api_group: ApiGroupLookup
) -> tuple[list[Function], Function | None]:
    """Return the runtime's functions, and `main` if it is found.

    GCC's layout is the entry point's object file, then the program, then helpers that call only the C library.
    """
    found, pending, seen = [entry_function], list(entry_function.callees), {entry_function.start}
    main = _find_gcc_main(call_graph, entry_function)
    while pending and len(seen) < MAX_FUNCTIONS:
        offset = pending.pop()
        if offset in seen or (function := call_graph.get_function(offset)) is None or function == main:
            continue
        seen.add(offset)
        if abs(offset - entry_function.start) <= ENTRY_OBJECT_BYTES and (
            offset < entry_function.start or _has_start_up_calls(call_graph, [function])
        ):
            found.append(function)
            pending += function.callees
            main = main or _find_gcc_main(call_graph, function)
        else:
            found += _collect_helper_functions(call_graph, function, get_api_group)
    return found, main


def _find_gcc_main(call_graph: CallGraph, caller: Function) -> Function | None:
    """Return `main` if `caller` calls it. Both call MinGW's `__main`: `caller` just before `main`, and `main` first.

    Its position does not identify it, because an optimising GCC places it after all libraries.
    """
    calls = call_graph.list_direct_calls(caller)
    functions = [call_graph.get_function(offset) for offset in calls]
    for index in reversed(range(len(calls))):
        if (candidate := functions[index]) is not None:
            preceding = functions[max(index - MAX_CALLS_BEFORE_MAIN, 0) : index]
            first_calls = call_graph.list_direct_calls(candidate)[:2]  # a stack probe may come first
            if any(function and function.start in first_calls and not _is_thunk(function) for function in preceding):
                return candidate
    return None


def _collect_helper_functions(call_graph: CallGraph, root: Function, get_api_group: ApiGroupLookup) -> list[Function]:
    """Return `root` and its transitive callees if they are few and use only runtime imports; otherwise []."""
    found, pending = {root.start: root}, list(root.callees)
    while pending and len(found) <= MAX_HELPER_FUNCTIONS:
        if (offset := pending.pop()) not in found and (function := call_graph.get_function(offset)):
            found[offset] = function
            pending += function.callees
    imports = [entry for function in found.values() for entry in function.imports]
    is_helper = not pending and imports and all(_is_runtime_import(entry, get_api_group) for entry in imports)
    return list(found.values()) if is_helper else []


def _build_separate_ranges(
    call_graph: CallGraph, entry_function: Function, functions: list[Function], main: Function | None
) -> RuntimeCode:
    """Keep `functions` as separate ranges.

    Libraries follow the program, so code after the first helper may be runtime.
    """
    helpers = [
        function.start
        for function in functions
        if function.start > entry_function.start + ENTRY_OBJECT_BYTES and not _is_thunk(function)
    ]
    libraries = range(min(helpers) - HELPER_MARGIN_BYTES // 4, len(call_graph.image.data)) if helpers else range(0)
    entry_object = range(entry_function.start - ENTRY_OBJECT_BYTES, entry_function.stop)
    return RuntimeCode(
        certain=tuple(range(function.start, function.stop) for function in functions),
        possible=(libraries, entry_object),
        main=range(main.start, main.stop) if main else range(0),
        entry_object=range(entry_object.start, entry_object.stop + ENTRY_OBJECT_BYTES // 2),
    )
