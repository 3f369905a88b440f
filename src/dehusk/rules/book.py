"""Classify a feature from its name or payload, with the first matching rule."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from dehusk.core.errors import InputError
from dehusk.core.feature import CASE_FOLDED, Family, Feature
from dehusk.core.taxonomy import Concept, Grade
from dehusk.core.text import truncate_text
from dehusk.features.bookkeeping import describe_bookkeeping_kind
from dehusk.features.descriptions import decode_ascii, decode_utf16, describe_feature
from dehusk.features.names import parse_feature
from dehusk.features.windows_api import load_api_catalogue
from dehusk.rules.detectors import DETECTORS
from dehusk.rules.rule import INDEX_KEY_LENGTH, Rule, read_rules
from dehusk.rules.symbols import demangle_name
from dehusk.schema.findings import FeatureClassification

_MAX_SUBJECT_LENGTH = 2048  # characters of a feature that the matchers see
_MIN_FRAGMENT_LENGTH = 5  # bytes of an n-gram that matches as a substring of a rule's fragment
_PLACEHOLDER_PATTERN = re.compile(r"\{(match|feature)\}")
_NO_MATCH_REASONS = {
    Family.NGRAM: "These bytes fit no known structure. Only the files can show where they lie.",
    Family.STRING: "This string is not one that the rules know. Only the files can show what it is for.",
    Family.OPCODE: "These opcodes may be the program's own code, library code or data; the name cannot say.",
    Family.IMPORT: "This is not a Windows or run-time function that the rules know.",
    Family.DLL: "This is not a Windows or run-time library that the rules know.",
}


class RuleMatch(NamedTuple):
    rule: Rule
    matched_text: str  # replaces {match} in the rule's reason


class RuleBook:
    """An ordered list of rules, in which the first match takes precedence."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        self._matcher = RuleMatcher(self.rules)

    def judge(self, feature: Feature) -> FeatureClassification:
        """Classify `feature` with the first matching rule. Its payload may be of any length, in ASCII or UTF-16."""
        match = self._matcher.find_first_match(feature)
        if match is None:
            return self._classify_unmatched_feature(feature)
        rule, matched_text = match
        if rule.detector or _is_text(matched_text):
            match_description = truncate_text(matched_text, 160)
        else:
            match_description = truncate_text(matched_text.encode("latin-1").hex(" "), 48)
        reason = _PLACEHOLDER_PATTERN.sub(
            lambda placeholder: match_description if placeholder[1] == "match" else describe_feature(feature),
            rule.reason,
        )
        grade = Grade.NONE if rule.shares == {Concept.UNKNOWN: 1.0} else Grade.INFERRED
        return FeatureClassification.from_shares(rule.shares, grade, reason, rule.security)

    def has_match(self, feature: Feature) -> bool:
        """Whether any rule matches `feature`, including one that declares it unknown."""
        return self._matcher.find_first_match(feature) is not None

    def check_examples(self, rule: Rule) -> list[str]:
        """Return a message for each example of `rule` that fails, also where an earlier rule shadows it."""
        single_rule_matcher = RuleMatcher([rule])
        failures = [
            f"matches {name!r}, but must not"
            for name in rule.no_match
            if single_rule_matcher.find_first_match(parse_feature(name))
        ]
        for name in rule.match:
            feature = parse_feature(name)
            if not single_rule_matcher.find_first_match(feature):
                failures.append(f"does not match {name!r} (parsed as {feature.family}), but must")
            elif (match := self._matcher.find_first_match(feature)) and match.rule is not rule:
                failures.append(f"is shadowed for the example {name!r} by the earlier rule {match.rule.id!r}")
        return failures

    def _classify_unmatched_feature(self, feature: Feature) -> FeatureClassification:
        if feature.family is Family.BOOKKEEPING:
            reason = f"This column is {describe_bookkeeping_kind(feature.token)}, not a static feature of the file."
            return FeatureClassification.from_concept(Concept.LEAK, Grade.INFERRED, reason)
        if feature.family is Family.STRING and (
            symbol := _parse_symbol_name(feature.payload, feature.detail == CASE_FOLDED)
        ):
            classification = self.judge(symbol)
            if classification.grade is not Grade.NONE:
                return classification.replace_fields(
                    reason=f"The string spells the name of an import. {classification.reason}"
                )
        if feature.detail == CASE_FOLDED and not re.search(rb"[aeiou].*[eio]", feature.payload):
            # Machine code that reads as text, and packers' marks, are upper case. Words must not match those rules.
            classification = self.judge(replace(feature, payload=feature.payload.upper(), detail=""))
            if classification.concept in (Concept.TOOLCHAIN, Concept.PACKING):
                return classification
        return _create_unknown_classification(feature.family)


def load_rules(extra: Sequence[Path] | Path | str = ()) -> RuleBook:
    """Return the rules in the TOML files `extra`, followed by the built-in rules.

    Raises InputError if a file is malformed or one of its rules fails its own examples.
    """
    if not extra:
        return _load_built_in_rules()
    paths = [extra] if isinstance(extra, str | Path) else extra
    user_rules = [(path, rule) for path in map(Path, paths) for rule in read_rules(path)]
    book = RuleBook([*(rule for _, rule in user_rules), *_load_built_in_rules().rules])
    for path, rule in user_rules:
        if failures := book.check_examples(rule):
            raise InputError(f"{path.name}: the rule {rule.id!r} {failures[0]}. Correct the rule or the example.")
    return book


class RuleMatcher:
    """Finds the first matching rule through one index for each feature family and encoding."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._indexes: dict[tuple[Family, bool], _RuleIndex] = {}

    def __reduce__(self) -> tuple[type[RuleMatcher], tuple[Sequence[Rule]]]:
        """Pickle only the rules. The indexes hold functions, so each study worker rebuilds them."""
        return RuleMatcher, (self._rules,)

    def find_first_match(self, feature: Feature) -> RuleMatch | None:
        utf16_text = decode_utf16(feature.payload[: 2 * _MAX_SUBJECT_LENGTH]) if feature.payload else None
        key = (feature.family, utf16_text is not None)
        index = self._indexes.get(key) or self._indexes.setdefault(key, _RuleIndex(self._rules, *key))
        subject = utf16_text or feature.token or feature.payload[:_MAX_SUBJECT_LENGTH].decode("latin-1")
        subject = (subject or " ".join(feature.mnemonics) or feature.name)[:_MAX_SUBJECT_LENGTH]
        return index.find_first_match(subject, feature.detail == CASE_FOLDED)


class _RuleIndex:
    """The rules of one family and encoding. Literals are looked up by key; only patterns and detectors are run."""

    def __init__(self, rules: Sequence[Rule], family: Family, is_utf16: bool) -> None:
        excluded_encoding = "bytes" if is_utf16 else "utf16"
        self._rules = [rule for rule in rules if family in rule.families and rule.encoding != excluded_encoding]
        # Every entry starts with an index into `_rules`; the lowest index takes precedence.
        self._exact_literals: dict[str, tuple[int, str]] = {}
        self._rule_by_api_group: dict[str, int] = {}
        self._substrings_by_prefix: dict[str, list[tuple[int, str, bool]]] = defaultdict(list)
        self._fragments_by_window: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._search_functions: list[tuple[int, Callable[[str], re.Match[str] | str | None]]] = []
        for rule_index, rule in enumerate(self._rules):
            self._add_literals(rule_index, rule, family)
            if rule.pattern:
                self._search_functions.append((rule_index, rule.pattern.search))
            if rule.symbol_pattern:
                self._search_functions.append((rule_index, partial(_match_symbol, rule.symbol_pattern)))
            if rule.detector:
                self._search_functions.append((rule_index, DETECTORS[rule.detector]))

    def _add_literals(self, rule_index: int, rule: Rule, family: Family) -> None:
        for literal in rule.equals:
            self._exact_literals.setdefault(literal.lower(), (rule_index, literal))
        self._rule_by_api_group = dict.fromkeys(rule.api_groups, rule_index) | self._rule_by_api_group
        fragments = [*rule.fragments, *(fragment.decode("latin-1") for fragment in rule.hex_fragments)]
        for literals, is_fragment in ((rule.contains, False), (fragments, True)):
            for literal in literals:
                prefix = literal.lower()[:INDEX_KEY_LENGTH]
                self._substrings_by_prefix[prefix].append((rule_index, literal, is_fragment))
        for fragment in fragments if family is Family.NGRAM else ():
            starts = range(len(fragment) - INDEX_KEY_LENGTH + 1)
            for window in {fragment[start : start + INDEX_KEY_LENGTH] for start in starts}:
                self._fragments_by_window[window].append((rule_index, fragment))

    def find_first_match(self, subject: str, is_case_folded: bool) -> RuleMatch | None:
        lower_subject = subject.lower()
        best_index, matched_text = self._exact_literals.get(lower_subject) or (len(self._rules), "")
        api = load_api_catalogue().get(lower_subject) if self._rule_by_api_group else None
        if api and self._rule_by_api_group.get(api.group, best_index) < best_index:
            best_index, matched_text = self._rule_by_api_group[api.group], api.canonical_name
        if substrings := self._substrings_by_prefix:
            for start in range(len(lower_subject) - INDEX_KEY_LENGTH + 1):
                if (prefix := lower_subject[start : start + INDEX_KEY_LENGTH]) in substrings:
                    for rule_index, literal, is_fragment in substrings[prefix]:
                        if rule_index < best_index and _has_literal_at(
                            subject, start, literal.lower() if is_case_folded else literal, is_fragment
                        ):
                            best_index, matched_text = rule_index, literal
        for rule_index, fragment in self._fragments_by_window.get(subject[:INDEX_KEY_LENGTH], ()):
            if rule_index < best_index and subject in fragment and _is_specific_window(subject):
                best_index, matched_text = rule_index, fragment
        for rule_index, search in self._search_functions:
            if rule_index >= best_index:
                break
            if match := search(subject):
                return RuleMatch(self._rules[rule_index], match if isinstance(match, str) else match[0])
        return RuleMatch(self._rules[best_index], matched_text) if best_index < len(self._rules) else None


def _match_symbol(pattern: re.Pattern[str], subject: str) -> str | None:
    name = demangle_name(subject)
    return name.removesuffix("::") if pattern.match(name) else None


def _has_literal_at(subject: str, start: int, literal: str, is_fragment: bool) -> bool:
    """A fragment must match exactly. A `contains` literal ignores case, and must not start inside a word."""
    if is_fragment:
        return subject.startswith(literal, start)
    is_inside_word = literal[0].isalpha() and subject[start - 1 : start].isalpha()  # "Tor browser", "editor browser"
    return not is_inside_word and subject[start : start + len(literal)].lower() == literal.lower()


def _is_specific_window(window: str) -> bool:
    """A window that is short or mostly zero bytes occurs in any structure."""
    return len(window) >= _MIN_FRAGMENT_LENGTH and 2 * window.count("\0") < len(window)


@cache
def _create_unknown_classification(family: Family) -> FeatureClassification:
    reason = _NO_MATCH_REASONS.get(family, "The name does not say what this column measures.")
    return FeatureClassification.from_concept(Concept.UNKNOWN, Grade.NONE, reason)


@cache
def _load_built_in_rules() -> RuleBook:
    paths = sorted(files(__package__).joinpath("data").iterdir(), key=lambda path: path.name)
    return RuleBook([rule for path in paths if path.name.endswith(".toml") for rule in read_rules(path)])


def _parse_symbol_name(payload: bytes, is_case_folded: bool) -> Feature | None:
    """Return the DLL or import feature that the string `payload` names, if any."""
    text = payload[:256].replace(b"\0", b"").decode("latin-1")
    token = text.lower()
    if token.endswith((".dll", ".drv")):
        return Feature(text, Family.DLL, token=token)
    api = load_api_catalogue().get(token)
    # Some function names are English words (Sleep, connect), and such a string is more often the word.
    is_english_word = text.isalpha() and text in (token, token.title(), token.upper())
    if api and is_case_folded:
        text = api.canonical_name
        is_english_word = text.isalpha() and text in (token, token.title())
    is_c_function = api is not None and api.group == "c_library" and not api.is_word
    if api and api.canonical_name == text and (not is_english_word or is_c_function):
        return Feature(text, Family.IMPORT, token=token)
    return Feature(text, Family.IMPORT, token=token) if text.startswith("__") else None


def _is_text(matched_text: str) -> bool:
    return max(matched_text, default="") > "\xff" or decode_ascii(matched_text.encode("latin-1")) is not None
