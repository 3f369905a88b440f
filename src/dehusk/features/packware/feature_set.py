"""packware's columns as a `FeatureSet`. The extractor and locator are imported lazily, because they load numba."""

import re
from collections.abc import Sequence

from dehusk.core.feature import Family, Feature
from dehusk.features.fields import parse_field
from dehusk.features.protocols import ExtractionOptions, ExtractionPlan, Extractor, FeatureSet, Locator, ModelInputs

_PAYLOAD_PREFIXES = {"ngram": Family.NGRAM, "ngrams": Family.NGRAM, "string": Family.STRING, "str": Family.STRING}
_SYMBOL_PREFIXES = {"imp": Family.IMPORT, "exp": Family.EXPORT}
_SINGLE_QUOTES, _DOUBLE_QUOTES = "'`\u2018\u2019", '"\u201c\u201d'
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"0": b"\0", b"\\": b"\\", b"'": b"'", b'"': b'"'}
_HEX = re.compile(r"(?:0x)?((?:[0-9a-fA-F]{2}[ _]?){4,})")
_MNEMONICS = re.compile(r"[a-z][a-z0-9]*(?:[ _]+[a-z][a-z0-9]*)*")
_SELECTION_NOTE = "The n-gram, string, opcode and import columns were chosen by frequency alone, without labels."


class PackwareFeatureSet(FeatureSet):
    """Presence flags over an open vocabulary, and header fields."""

    name = "packware"
    accepts_vocabulary = True

    def parse_column_name(self, name: str) -> Feature | None:
        """Parse the prefixed names. Field and DLL names are shared with other tables, and `parse_feature` has them."""
        prefix, _, rest = name.strip().partition("_")
        return _parse_prefixed_name(name, prefix.lower(), rest) if rest else None

    def match_model_inputs(self, inputs: ModelInputs) -> ExtractionPlan | None:
        """Match any named columns as a vocabulary; extraction reports those that it cannot compute."""
        if inputs.column_count and not inputs.names:
            return None
        notes = self._describe_ambiguous_underscores(inputs.names) if inputs.replaces_spaces else ()
        return ExtractionPlan(self.name, list(inputs.names) or None, notes)

    def create_extractor(self, options: ExtractionOptions) -> Extractor:
        from dehusk.features.packware.extractor import PackwareExtractor
        from dehusk.features.packware.vocabulary import select_vocabulary
        from dehusk.runtime.isolation import map_isolated

        if options.vocabulary is not None:
            return PackwareExtractor(options.vocabulary)
        vocabulary = select_vocabulary(options.samples, workers=options.workers, mapper=options.mapper or map_isolated)
        return PackwareExtractor(vocabulary, notes=(_SELECTION_NOTE,))

    def create_locator(self, features: Sequence[Feature], max_hits: int) -> Locator:
        from dehusk.features.packware.locator import PackwareLocator

        return PackwareLocator(features, max_hits)

    def _describe_ambiguous_underscores(self, names: Sequence[str]) -> tuple[str, ...]:
        features = filter(None, map(self.parse_column_name, names))
        if not (ambiguous := [feature.name for feature in features if b"_" in feature.payload]):
            return ()
        return (
            f"LightGBM stores a space in a name as an underscore, so {len(ambiguous):,} of its strings and n-grams, "
            f"such as {ambiguous[0][:60]!r}, may have been sought with the wrong byte. Its training table has the true "
            "names.",
        )


def _parse_prefixed_name(name: str, prefix: str, rest: str) -> Feature | None:
    if family := _SYMBOL_PREFIXES.get(prefix):
        return Feature(name, family, token=rest.lower())
    if family := _PAYLOAD_PREFIXES.get(prefix):
        payload = _parse_bytes_literal(rest)
        if payload is None and family is Family.NGRAM and (digits := _HEX.fullmatch(rest)):
            payload = bytes.fromhex(digits[1].replace("_", " "))
        if payload is None and prefix == "str" and not parse_field(name):
            payload = _unescape_text(rest)
        return Feature(name, family, payload) if payload else None
    if prefix == "opcode" and _MNEMONICS.fullmatch(rest := rest.lower()) and rest not in ("count", "nb", "entropy"):
        return Feature(name, Family.OPCODE, mnemonics=tuple(rest.replace("_", " ").split()))
    return None


def _parse_bytes_literal(text: str) -> bytes | None:
    """Parse a bytes repr, tolerating curly quotes, a missing `b` and a missing closing quote."""
    text = text.removeprefix("b")
    if not text or text[0] not in _SINGLE_QUOTES + _DOUBLE_QUOTES:
        return None
    closing = _SINGLE_QUOTES if text[0] in _SINGLE_QUOTES else _DOUBLE_QUOTES
    return _unescape_text(text[1:-1] if text[-1] in closing else text[1:])


def _unescape_text(text: str) -> bytes:
    if not text.isascii():
        text = text.translate({0x2018: "`", 0x2019: "'", 0x201C: '"', 0x201D: '"'})
    raw = text.encode(errors="replace")
    return _ESCAPE.sub(_decode_escape, raw) if b"\\" in raw else raw


def _decode_escape(match: re.Match[bytes]) -> bytes:
    # A repr never writes \00 or \f7, so these can only be hex escapes that lost their x.
    code = match[1]
    return bytes((int(code[-2:], 16),)) if len(code) > 1 else _ESCAPED.get(code, match[0])
