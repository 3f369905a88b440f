"""One file's contributions in the terminal."""

import re
import shutil
import textwrap
from collections.abc import Iterator

from dehusk.core.taxonomy import Concept
from dehusk.core.text import escape_unprintable
from dehusk.schema.attribution import FeatureContribution, FileAttribution
from dehusk.schema.causes import ABSENT_CONCEPT_NAMES, format_feature_value
from dehusk.schema.observations import Excerpt

INDENT = " " * 10
MAX_WIDTH = 120
MAX_HIT_BYTES = 16
MAX_REGIONS = 3
_SENTENCE_BOUNDARY = re.compile(r"(?<=\.) (?=[A-Z])")


def print_attribution(attribution: FileAttribution) -> None:
    width = min(MAX_WIDTH, shutil.get_terminal_size((MAX_WIDTH, 0)).columns)
    for line in map(escape_unprintable, _format_lines(attribution)):
        indent = INDENT if line.startswith(" ") else ""
        print(textwrap.fill(line, max(width, 90), subsequent_indent=indent, break_on_hyphens=False))


def _format_lines(attribution: FileAttribution) -> Iterator[str]:
    packing = {
        True: f"packed ({attribution.packer or 'packer unknown'})",
        False: "not packed",
        None: "of unclear packing",
    }
    threshold = f"{'an assumed' if attribution.threshold_assumed else 'the'} threshold of {attribution.threshold:g}"
    decision = "flagged" if attribution.flagged else "not flagged"
    score = f"{attribution.model} scores it {attribution.score:.4f}"
    yield f"{attribution.file} is {decision}: {score}, against {threshold}."
    yield f"SHA-256 {attribution.sha256}; by static inspection, {packing[attribution.packed]}."
    if reference := attribution.reference:
        yield f"It is compared with {reference.file}, which scores {reference.score:.4f}."
    yield from attribution.notes
    yield ""
    yield "By concept (+ is towards malicious)"
    for concept, contribution in attribution.concepts.items():
        is_unsigned = concept is Concept.CERTIFICATE and attribution.signed is False
        name = ABSENT_CONCEPT_NAMES[concept] if is_unsigned else concept.value
        yield _format_row(contribution, name if name == concept.verdict.value else f"{name} ({concept.verdict})")
    yield ""
    if attribution.method == "occlusion":
        yield "Score with one structure overwritten" + ("" if attribution.structures else ": always the same")
        for effect in attribution.structures:
            yield f"{effect.score:8.4f}  {effect.structure}" + " (a parser needs it)" * effect.is_parsed
    else:
        yield "By feature" + " (sampled)" * (attribution.method == "sampled")
        printed_sentences: set[str] = set()
        for feature in attribution.features:
            yield from _format_feature(feature, attribution, printed_sentences)
    if attribution.other_features:
        yield _format_row(attribution.others, f"{attribution.other_features:,} smaller features together")
    yield ""
    yield _format_row(attribution.total, "sum of the contributions")
    yield _format_row(attribution.base, f"base value: {_describe_base(attribution)}")
    if attribution.output == "margin":
        yield _format_row(attribution.margin, "margin")
    slope = "" if attribution.slope == 1 else f"{attribution.slope or 0:g} x "
    yield f"{attribution.score:8.4f}  score" + (
        "" if attribution.slope is None else f" = 1 / (1 + exp(-{slope}margin))"
    )


def _describe_base(attribution: FileAttribution) -> str:
    if attribution.reference:
        return f"the reference's {attribution.output}"
    if attribution.method == "occlusion":
        return "the score with every concept overwritten"
    return "the model's expected margin over all files"


def _format_row(contribution: float, text: str) -> str:
    return f" {contribution:+7.3f}  {text}"


def _format_feature(
    feature: FeatureContribution, attribution: FileAttribution, printed_sentences: set[str]
) -> Iterator[str]:
    """Omit the sentences of the reason that are in `printed_sentences`, and add the others to it."""
    finding = feature.finding
    contrast = f", against {format_feature_value(feature.reference_value)}" if attribution.reference else ""
    title = f"{finding.label} = {format_feature_value(feature.value)}{contrast}"
    yield _format_row(feature.contribution, f"{title}  [{finding.concept}, {finding.grade}]")
    sentences = []
    for sentence in _SENTENCE_BOUNDARY.split(finding.reason):
        # A rule's sentence is the same for every feature that it matches, apart from the feature's label.
        if (key := sentence.replace(finding.label, "")) not in printed_sentences:
            printed_sentences.add(key)
            sentences.append(sentence)
    if sentences:
        yield INDENT + " ".join(sentences)
    regions = list(finding.observation.regions.items()) if finding.observation else []
    if len(regions) > 1:
        yield f"{INDENT}in " + ", ".join(f"{region} ({share:.0%})" for region, share in regions[:MAX_REGIONS])
    if excerpt := feature.excerpt:
        section = f" in {excerpt.section}" if excerpt.section else ""
        origin = "" if excerpt.sha256 == attribution.sha256 else " of the reference"
        yield f"{INDENT}at 0x{excerpt.offset:x}{origin} ({excerpt.region}{section}): {_format_hit(excerpt)}"
        yield from (f"{INDENT}0x{line.offset:x}  {line.text}" for line in excerpt.disassembly if line.in_hit)


def _format_hit(excerpt: Excerpt) -> str:
    """Return the first MAX_HIT_BYTES of the hit in hex, and the string that contains it."""
    first, last = excerpt.hit_range
    hit = slice(first, min(last, first + MAX_HIT_BYTES))
    ellipsis = " ..." * (excerpt.length > MAX_HIT_BYTES)
    return f"{bytes.fromhex(excerpt.hex)[hit].hex(' ')}{ellipsis}  |{excerpt.string or excerpt.text[hit]}|"
