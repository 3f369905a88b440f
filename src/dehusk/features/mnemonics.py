"""Column names that consist of x86 mnemonics: `mov`, `push call mov`, `('xor', 'jnz')`, `op_rdtsc_count`."""

import re
from functools import cache

MAX_NAME_LENGTH = 200
_CONDITIONS = "z nz c nc na nae nb nbe ng nge nl nle pe po"  # aliases that Capstone does not print
_OTHER_DISASSEMBLERS = """
retn iret pusha pushad popa popad pushf popf movs cmps scas stos lods ins outs xlat setalc icebp fwait fstsw fstcw finit
fclex fsave fstenv faddp fcomip fucomip loopz loopnz rep repe repne repz repnz lock movl movb pushl popl addl subl cmpl
cmpb leal testl testb xorl andl orl calll retl retq callq pushq popq leaq movzbl movzwl cltd cwtl
"""
# English words, abbreviations and assembler directives, which are mnemonics only in a table of mnemonics.
_AMBIGUOUS_WORDS = """
add and not out test call loop enter leave wait pause lock rep bound into div mul sub int inc dec str std ret pop neg
cwd cli monitor serialize sal sar lar les das ins outs db dw dd dq align proc endp rtn bad
"""
# Tables of mnemonic counts often count registers too.
_REGISTERS = (
    "eax ebx ecx edx esi edi ebp esp eip rax rbx rcx rdx rsi rdi rbp rsp rip ax bx cx dx si di bp sp cs ds es fs gs ss"
)
_AMBIGUOUS = frozenset(f"{_AMBIGUOUS_WORDS} {_REGISTERS}".split())
# AT&T's operand sizes (`sarl`, `fildll`, `movsbq`), and comparisons that spell out their predicate (`cmpltsd`).
_VARIANT = re.compile(
    r"mov[sz][bwl][wlq]|v?cmp(?:n?(?:eq|lt|le|gt|ge)|(?:un)?ord)[ps][sd]|(?:data|addr)(?:16|32)|c[blwq]t[wldqo]"
    r"|(?P<stem>\w{2,}?)(?:ll|[bwlqst])"
)
_PREFIX = re.compile(
    r"(?:(?:op|ops|opc|op_?codes?|asm|mnemonics?|instr|instructions?)(?:[_ ]?(?:count|freq|\d?[_ ]?n?gram))?"
    r"|(?P<generic>\d[_-]?gram|(?:uni|bi|tri|n)gram|freq|count|num|tfidf))[_.:= -]+"
)
_SUFFIX = re.compile(r"[_. ](?:count|cnt|freq|frequency|ratio)$")
_SEPARATORS = re.compile(r"""[\s_,;|+>()\[\]'"-]+""")


def parse_mnemonics(name: str, allow_ambiguous: bool = False) -> tuple[str, ...]:
    """Return the mnemonics of the column `name`, or () if it has any other word.

    Without `allow_ambiguous`, a name such as `add` or `in_out` needs a prefix such as `op_`, or one certain mnemonic.
    """
    if len(name) > MAX_NAME_LENGTH:
        return ()
    text = _SUFFIX.sub("", name.strip().lower())
    if prefix := _PREFIX.match(text):
        text, allow_ambiguous = text[prefix.end() :], allow_ambiguous or not prefix["generic"]
    words = tuple(filter(None, _SEPARATORS.split(text)))
    if not all(word in _load_mnemonics() or (allow_ambiguous and _is_mnemonic_variant(word)) for word in words):
        return ()
    return words if allow_ambiguous or any(len(word) > 2 and word not in _AMBIGUOUS for word in words) else ()


def _is_mnemonic_variant(word: str) -> bool:
    match = _VARIANT.fullmatch(word)
    return match is not None and (match["stem"] is None or match["stem"] in _load_mnemonics())


@cache
def _load_mnemonics() -> frozenset[str]:
    from capstone import x86_const

    names = {name.removeprefix("X86_INS_").lower() for name in vars(x86_const) if name.startswith("X86_INS_")}
    aliases = {stem + condition for stem in ("j", "set", "cmov") for condition in _CONDITIONS.split()}
    return frozenset((names - {"invalid", "ending"}) | aliases | {*_OTHER_DISASSEMBLERS.split()} | _AMBIGUOUS)
