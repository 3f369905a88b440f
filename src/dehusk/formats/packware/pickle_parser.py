"""Parse a pickle as inert data. Nothing is imported or called: each requested call becomes a `Call` record.

`pickle.Unpickler` with a restricted `find_class` is insufficient: it passes untrusted arguments to the allowed
callables, and it copies every byte string, which may be gigabytes.
"""

import pickle
import pickletools
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dehusk.core.errors import InputError

MAX_OBJECTS = 5_000_000  # a DataFrame needs about 30 per block and 2 per numpy scalar


@dataclass(frozen=True, slots=True)
class GlobalReference:
    """A reference to an allowed class or function."""

    tag: str  # its value in the allow-list


@dataclass(eq=False, slots=True)
class Call:
    """A call that the pickle requested, with the state that BUILD would set on its result."""

    tag: str  # of the callable
    arguments: tuple[Any, ...]
    state: Any = None

    def __repr__(self) -> str:  # the fields may be huge or circular
        return f"<{self.tag}>"


def _decode_text(raw: memoryview) -> str:
    return str(raw, "utf-8", "backslashreplace")


def _decode_bytes(raw: memoryview) -> bytes | memoryview:
    """Return a long byte string as a view, and a short one as a copy."""
    return raw if len(raw) > 255 else bytes(raw)


_FIXED_SIZE_ARGUMENTS = {
    code[0]: struct.Struct(layout)
    for layout, codes in {
        "<B": (pickle.PROTO, pickle.BININT1, pickle.BINGET, pickle.BINPUT),
        "<H": (pickle.BININT2,),
        "<i": (pickle.BININT,),
        "<I": (pickle.LONG_BINGET, pickle.LONG_BINPUT),
        "<Q": (pickle.FRAME,),
        ">d": (pickle.BINFLOAT,),
    }.items()
    for code in codes
}
_LENGTH_PREFIXED_ARGUMENTS: dict[int, tuple[int, Callable[[memoryview], Any]]] = {
    pickle.SHORT_BINUNICODE[0]: (1, _decode_text),
    pickle.BINUNICODE[0]: (4, _decode_text),
    pickle.BINUNICODE8[0]: (8, _decode_text),
    pickle.SHORT_BINBYTES[0]: (1, _decode_bytes),
    pickle.BINBYTES[0]: (4, _decode_bytes),
    pickle.BINBYTES8[0]: (8, _decode_bytes),
    pickle.BYTEARRAY8[0]: (8, _decode_bytes),
    pickle.LONG1[0]: (1, lambda raw: int.from_bytes(raw, "little", signed=True)),
}
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}
_VALUE_OPCODES = {
    *_LENGTH_PREFIXED_ARGUMENTS,
    *_CONSTANTS,
    pickle.BININT[0],
    pickle.BININT1[0],
    pickle.BININT2[0],
    pickle.BINFLOAT[0],
}
_OPCODE_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
_MAX_GLOBAL_LENGTH = 512


def parse_pickle(content: memoryview, allowed_globals: Mapping[str, str]) -> Any:
    """Return the pickle's root object, made of built-in values, `GlobalReference` and `Call` records.

    Args:
        content: A pickle of protocol 3 to 5. Long byte strings in the result are views of it.
        allowed_globals: The tag of each allowed "module.name". Any other global raises `InputError`.
    """
    try:
        return _Interpreter(allowed_globals).evaluate_instructions(_iter_instructions(content))
    except (LookupError, ValueError, struct.error) as error:
        if isinstance(error, InputError):
            raise
        raise InputError("it is malformed or truncated. Download it again.") from error


def _iter_instructions(content: memoryview) -> Iterator[tuple[str, Any]]:
    """Yield each opcode's name and argument. Opcodes that only push their argument are named "VALUE"."""
    position = 0
    argument: Any
    while True:
        code, argument = content[position], None
        position += 1
        if code in _CONSTANTS:
            argument = _CONSTANTS[code]
        elif code in _FIXED_SIZE_ARGUMENTS:
            [argument] = _FIXED_SIZE_ARGUMENTS[code].unpack_from(content, position)
            position += _FIXED_SIZE_ARGUMENTS[code].size
        elif code in _LENGTH_PREFIXED_ARGUMENTS:
            prefix_bytes, decode = _LENGTH_PREFIXED_ARGUMENTS[code]
            start = position + prefix_bytes
            position = start + int.from_bytes(content[position:start], "little")
            argument = decode(content[start:position])
        elif code == pickle.GLOBAL[0]:
            module, name, _ = bytes(content[position : position + _MAX_GLOBAL_LENGTH]).split(b"\n", 2)
            argument = module.decode(), name.decode()
            position += len(module) + len(name) + 2
        elif code == pickle.STOP[0]:
            if position < len(content):
                raise InputError("more data follows the end of the pickle, so it is rejected.")
            return
        elif code not in _OPCODE_NAMES:
            raise InputError("it is not a pickle, or is malformed. If it is compressed, decompress it first.")
        yield "VALUE" if code in _VALUE_OPCODES else _OPCODE_NAMES[code], argument


class _Interpreter:
    """Evaluates the subset of pickle opcodes that a DataFrame needs."""

    def __init__(self, allowed_globals: Mapping[str, str]) -> None:
        self.allowed_globals = allowed_globals
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.object_count = 0

    def evaluate_instructions(self, instructions: Iterator[tuple[str, Any]]) -> Any:
        for opcode, argument in instructions:
            match opcode:
                case "VALUE":
                    self.stack.append(argument)
                case "BINGET" | "LONG_BINGET":
                    self.stack.append(self.memo[argument])
                case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                    self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
                case "MARK":
                    self.marks.append(len(self.stack))
                case "APPEND" | "APPENDS":
                    items = self._pop_items(1 if opcode == "APPEND" else None)
                    _require_type(self.stack[-1], list).extend(items)
                case "SETITEM" | "SETITEMS":
                    items = self._pop_items(2 if opcode == "SETITEM" else None)
                    # Keys must be strings, because hashing a deeply nested tuple can overflow the C stack.
                    keys = [_require_type(key, str) for key in items[::2]]
                    _require_type(self.stack[-1], dict).update(zip(keys, items[1::2], strict=True))
                case "BUILD":
                    state = self.stack.pop()
                    _require_type(self.stack[-1], Call).state = state
                case "PROTO" | "FRAME":
                    pass
                case _:
                    self.stack.append(self._build_object(opcode, argument))
        [result] = self.stack
        return result

    def _build_object(self, opcode: str, argument: Any) -> Any:
        self.object_count += 1
        if self.object_count > MAX_OBJECTS:
            raise InputError(f"it exceeds the limit of {MAX_OBJECTS:,} objects.")
        match opcode:
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return tuple(self._pop_items(None))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop_items(int(opcode[-1])))
            case "GLOBAL" | "STACK_GLOBAL":
                return self._resolve_global(*(argument or self._pop_items(2)))
            case "REDUCE" | "NEWOBJ":
                reference, arguments = self._pop_items(2)
                return Call(_require_type(reference, GlobalReference).tag, _require_type(arguments, tuple))
        raise InputError(
            f"it uses the opcode {opcode}, which a table pickled with protocol 3 or later does not, so it is rejected."
        )

    def _resolve_global(self, module: Any, name: Any) -> GlobalReference:
        qualified_name = (
            f"{_require_type(module, str)[:_MAX_GLOBAL_LENGTH]}.{_require_type(name, str)[:_MAX_GLOBAL_LENGTH]}"
        )
        if qualified_name not in self.allowed_globals:
            raise InputError(
                f"it names {qualified_name!r}, which is not on the allow-list for tables, so it is rejected. "
                "None of it was run. If you made the table yourself, save it as Parquet."
            )
        return GlobalReference(self.allowed_globals[qualified_name])

    def _pop_items(self, count: int | None) -> list[Any]:
        """Pop `count` items, or all items above the last mark if `count` is None."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError("stack underflow")
        items = self.stack[start:]
        del self.stack[start:]
        return items


def _require_type(value: Any, expected_type: type) -> Any:
    if not isinstance(value, expected_type):
        raise InputError(f"it has a {type(value).__name__} where a {expected_type.__name__} is expected.")
    return value
