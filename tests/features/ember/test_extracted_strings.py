import random
import re
import string

import numpy as np
import pytest

from dehusk.features.ember.constants import PATTERN_KEYS
from dehusk.features.ember.extraction.strings import extract_v2_strings, extract_v3_strings

HEX, OCTET = "[0-9a-fA-F]", r"(\d\d?|[01]\d\d|2[0-4]\d|25[0-5])"
GROUP, ALPHABET = HEX + "{1,4}", string.ascii_uppercase + string.ascii_lowercase + string.digits
MAC = rf"\b{HEX}{HEX}([-:]{HEX}{HEX}){{5}}\b"
CASE_SENSITIVE = (
    "/EmbeddedFile /FlateDecode /URI /bin/ /dev/ /proc/ /tmp/ /usr/ Invoke-Command Invoke-Expression Start-process"
)
REFERENCE_PATTERNS = {
    **{key: "(?i)" + re.escape(key) for key in PATTERN_KEYS},
    **{key: key for key in [*CASE_SENSITIVE.split(), "crypt"]},
    ".click(": "(?i).click",
    "base64string": ALPHABET + "+/",
    "btc_wallet": r"[13]((?![0OIl_])\w){25}",
    "dos_msg": "!This program ",
    "email_addr": MAC,
    "file_path": r"\bC:/",
    "ftp": "(?i)ftp:",
    "get": "(?i)get /",
    "http": "(?i)http/",
    "ipv4_addr": rf"\b{OCTET}(\.{OCTET}){{3}}\b",
    "ipv6_addr": rf"\b{GROUP}(:{GROUP}){{7}}\b|\b({GROUP}:){{1,7}}:\b|\b(:{GROUP}){{2,7}}\b",
    "mac_addr": MAC,
    "onlick": "(?i)onclick",
    "post": "(?i)post /",
    "registry_key": r"\b(HKCU|KHEY_|KHLM)",
    "url": r"\b(https?|ftp)://[\w!#$&-.:;=?@\[\]~]",
    "useragent": "(?i)user-agent",
}
FRAGMENTS = [
    *PATTERN_KEYS,
    *["click", "onclick", "C:/", "HKCU", "KHEY_", "KHLM", "HKEY_", "ftp://", "User-Agent", "HTTP/"],
    *("GET /", "POST /", "!This program ", ALPHABET, ALPHABET + "/", ALPHABET + "99/", ALPHABET + "+/"),
    *("1" + "z" * 24, "3" + "A" * 25, "0a:1b-2c:", "3d:4e:5f", "10.0.", "255.199", "256.1.1.1"),
]
SEPARATORS = [*"..::--/_ %lO\0\0\x7f\x80\t", "::", "0", "9", "25", "007", "ab", "face", "faced", "1.2."]


def count_with_regex(data):
    texts = [text.decode() for text in re.findall(rb"[ -\x7f]{5,}", data)]
    counts = {key: sum(bool(re.search(pattern, text)) for text in texts) for key, pattern in REFERENCE_PATTERNS.items()}
    return texts, {key: count for key, count in counts.items() if count}


def test_pattern_counts_match_regular_expressions():
    rng, seen = random.Random(0), set()
    for _ in range(24):
        fragments = [rng.choice(rng.choice((FRAGMENTS, SEPARATORS, SEPARATORS))) for _ in range(rng.choice((3, 5000)))]
        data = "".join(text.swapcase() if rng.random() < 0.2 else text for text in fragments).encode("latin-1")
        texts, expected = count_with_regex(data)
        group = extract_v3_strings(data)
        assert group["string_counts"] == expected
        assert group["numstrings"] == len(texts)
        assert group["printabledist"] == np.bincount(list("".join(texts).encode()) or [0], minlength=128)[32:].tolist()
        seen |= expected.keys()
    assert seen == set(PATTERN_KEYS)


def test_address_patterns_reject_near_matches():
    rng = random.Random(1)
    words, separators = ["1", "25", "255", "256", "0a", "ab", "face", "faced", "g", ""], [".", ":", "-"]
    texts = []
    for _ in range(6000):
        word_pair, separator = rng.sample(words, 2), rng.choice(separators)
        parts = [rng.choice(word_pair) + rng.choice([separator] * 9 + separators) for _ in range(rng.randrange(2, 9))]
        texts.append("".join(parts)[: rng.choice((-1, None))])
    data = "\0".join(texts).encode()
    expected = count_with_regex(data)[1]
    assert extract_v3_strings(data)["string_counts"] == expected
    assert min(expected[key] for key in ("ipv4_addr", "ipv6_addr", "mac_addr")) > 20


@pytest.mark.parametrize("start", range(16_376, 16_386))
def test_string_across_chunk_boundary_counts_once(start):
    group = extract_v3_strings(bytes(start) + b"a window\0")
    assert (group["numstrings"], group["printables"], group["string_counts"]) == (1, 8, {"window": 1})


def test_file_without_strings_gives_zeros():
    group = extract_v3_strings(b"abcd\0\x80")
    assert (group["numstrings"], group["avlength"], group["entropy"], group["string_counts"]) == (0, 0, 0, {})


def test_version_2_counts_matches_in_whole_file():
    group = extract_v2_strings(b"MZ\0MZMZ\0C:\\\0c:\\a c:/ HTTPS://http://\0HKEY_\0hkey_")
    assert [group[key] for key in ("MZ", "paths", "urls", "registry")] == [3, 2, 2, 1]
