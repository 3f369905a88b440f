import csv
import random
import string

import pytest

from dehusk.core.errors import InputError
from dehusk.core.feature import Family, Feature
from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.features.fields import get_field_titles
from dehusk.features.names import parse_feature
from dehusk.features.windows_api import load_api_groups
from dehusk.rules.book import load_rules

BOOK = load_rules()
USER_RULE = """
[[rule]]
id = "house-loader"
families = ["import"]
concept = "toolchain"
reason = "Our build adds {match}."
equals = ["CreateRemoteThread"]
match = ["imp_createremotethread"]
no_match = ["imp_createthread"]
"""


def classify_name(name):
    return BOOK.judge(parse_feature(name))


@pytest.mark.parametrize("rule", BOOK.rules, ids=lambda rule: rule.id)
def test_built_in_rule_passes_its_examples(rule):
    assert BOOK.check_examples(rule) == []


def test_rules_cover_every_field_and_api_group_once():
    assert len({rule.id for rule in BOOK.rules}) == len(BOOK.rules)
    assert sorted(group for rule in BOOK.rules for group in rule.api_groups) == sorted(load_api_groups())
    covered_tokens = [token for rule in BOOK.rules if Family.HEADER in rule.families for token in rule.equals]
    assert sorted(covered_tokens) == sorted(token for token in get_field_titles() if not token.startswith("rich_"))


def test_rules_classify_random_ngrams_as_unknown():
    rng = random.Random(0)
    verdicts = [classify_name(f"ngram_{rng.randbytes(6)!r}").verdict for _ in range(20_000)]
    assert verdicts.count(Verdict.UNKNOWN) >= 0.99 * len(verdicts)
    assert Verdict.BEHAVIOUR not in verdicts


@pytest.mark.parametrize("name_template", ["imp_{}", "{}.dll", "string_b'{}'", "pesection_3_field7{}", "{}"])
def test_rules_classify_random_names_as_unknown(name_template):
    rng = random.Random(1)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(6, 13))) for _ in range(3000)]
    assert {classify_name(name_template.format(word)).verdict for word in words} == {Verdict.UNKNOWN}


def test_unmatched_feature_has_grade_none():
    classification = classify_name("opcode_mov_push_call")
    assert (classification.grade, dict(classification.concept_shares)) == (Grade.NONE, {Concept.UNKNOWN: 1.0})


@pytest.mark.parametrize(
    ("name", "concept", "expected_text"),
    [
        (r"ngram_b'\x01\x05\x05\x07\x03\x08'", "certificate", "time-stamping"),
        ("string_b'QQSV'", "toolchain", "push ecx; push ecx; push ebx; push esi"),
        (r"ngram_b'\x00a\x00c\x00t'", "text", '"act"'),
        ("string_b'WriteProcessMemory'", "api", "WriteProcessMemory"),
        ("string_b'WININET.dll'", "api", "wininet.dll"),
        ("string_b'connect'", "unknown", "not one that the rules know"),
        ("malicious_vt", "leak", "antivirus"),
        ("similarity", "leak", "corpus"),
    ],
)
def test_reason_contains_matched_text(name, concept, expected_text):
    assert classify_name(name).concept == concept
    assert expected_text in classify_name(name).reason


def test_only_behaviour_sets_security_flag():
    names = ("imp_writeprocessmemory", "imp_enablewindow", "imp_getprocaddress")
    assert [classify_name(name).bears_on_security for name in names] == [True, False, None]


@pytest.mark.parametrize("encoding", ["ascii", "utf-16-le", "utf-16-be"])
def test_rules_match_ascii_and_utf16_strings(encoding):
    text = "x" * 300 + r" Software\Microsoft\Windows\CurrentVersion\Run"
    assert BOOK.judge(Feature("", Family.STRING, text.encode(encoding))).concept is Concept.INDICATOR


def test_utf16_string_matches_import_rule():
    assert BOOK.judge(Feature("", Family.STRING, "WriteProcessMemory".encode("utf-16-le"))).concept is Concept.API


def test_random_payload_produces_printable_reason():
    rng = random.Random(2)
    alphabets = [bytes(range(256)), b"\0\1\2\3\4\5\6\x13\x17\x1e01\x81\x82\xa0U", b"\0aA\x1b{}", b"AVW_^"]
    payloads = [bytes(rng.choices(rng.choice(alphabets), k=rng.randint(0, 30))) for _ in range(20_000)]
    for payload in [*payloads, b"a\0" * 10**6, b"0\x82" * 10**6]:
        classification = BOOK.judge(Feature("x", rng.choice([Family.NGRAM, Family.STRING]), payload))
        assert classification.reason.isprintable()
        assert sum(classification.concept_shares.values()) == pytest.approx(1)


def test_rules_classify_published_features(shared):
    with (shared / "data/paper_features.csv").open(encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    is_correct = [classify_name(row["feature"]).concept in row["concepts"].replace("|", " ").split() for row in rows]
    assert sum(is_correct) >= 0.9 * len(rows)


def test_user_rule_precedes_built_in_rules(tmp_path):
    (path := tmp_path / "user.toml").write_text(USER_RULE)
    classification = load_rules([path]).judge(parse_feature("imp_createremotethread"))
    assert (classification.concept, classification.reason) == (Concept.TOOLCHAIN, "Our build adds CreateRemoteThread.")
    assert classify_name("imp_createremotethread").concept is Concept.API


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('match = ["imp_createremotethread"]', 'match = ["imp_sleep"]', "does not match 'imp_sleep'"),
        ("imp_createthread", "CreateRemoteThread", "but must not"),
        ('no_match = ["imp_createthread"]', "", "no_match"),
        ('concept = "toolchain"', 'concept = "wrapper"', "certificate"),
        ('concept = "toolchain"', "shares = { api = 0.5 }", "sum to 0.5"),
        ('equals = ["CreateRemoteThread"]', 'pattern = "("', "regular expression"),
        ('equals = ["CreateRemoteThread"]', 'detector = "magic"', "no detector"),
        ('equals = ["CreateRemoteThread"]', 'hex_fragments = ["zz"]', "hex_fragments"),
        ("equals", "equal", "equal"),
        ("[[rule]]", "[[rule]", "not TOML"),
    ],
)
def test_load_rules_rejects_invalid_rule(tmp_path, old, new, message):
    (path := tmp_path / "user.toml").write_text(USER_RULE.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_rules([path])


def test_load_rules_rejects_shadowed_rule_and_missing_file(tmp_path):
    (path := tmp_path / "user.toml").write_text(USER_RULE + USER_RULE.replace("house-loader", "second"))
    with pytest.raises(InputError, match="earlier rule 'house-loader'"):
        load_rules([path])
    with pytest.raises(InputError, match="Cannot read"):
        load_rules([tmp_path / "absent.toml"])


def test_load_rules_accepts_single_path(tmp_path):
    (path := tmp_path / "user.toml").write_text(USER_RULE)
    assert load_rules(str(path)).rules[0].id == "house-loader"
