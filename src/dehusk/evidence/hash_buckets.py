"""Classify an EMBER hash bucket from the tokens that hash into it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from dehusk.core.dataset import Bucket, BucketTokens, TokenCount
from dehusk.core.feature import Feature
from dehusk.core.taxonomy import CATEGORIES, Concept, Grade, Verdict
from dehusk.core.text import truncate_text
from dehusk.evidence.located.classification import MIN_FILES
from dehusk.evidence.located.hit_counts import normalise_weights
from dehusk.features.descriptions import describe_feature
from dehusk.features.ember.columns import EmberColumn, get_ember_column
from dehusk.features.ember.common_names import get_common_tokens
from dehusk.features.ember.hashing import BlockKind
from dehusk.pe.rich import PRODUCTS
from dehusk.rules.book import RuleBook
from dehusk.rules.hashed_tokens import IMPORT_BLOCK_KINDS, classify_token
from dehusk.schema.findings import FeatureClassification, TokenShare, find_majority_concept

MAX_REPORTED_TOKENS = 8
MAX_LABEL_TOKENS = 2
MIN_REPORTED_SHARE = 0.05  # of a bucket, for a concept or a token
STUB_LIBRARY_PREFIX = "kernel32.dll:"
# These buckets sum a quantity for each token, which varies even if every row has the token.
_QUANTITY_BLOCK_KINDS = (
    BlockKind.SECTION_SIZE,
    BlockKind.SECTION_VIRTUAL_SIZE,
    BlockKind.SECTION_ENTROPY,
    BlockKind.RICH,
)
_UNPACKED_CATEGORY_CODES = (CATEGORIES.index("UB"), CATEGORIES.index("UM"))

type TokenClassification = tuple[FeatureClassification, tuple[TokenShare, ...]]  # no tokens unless a hash bucket


class _WeightedToken(NamedTuple):
    token: str
    share: float  # of the bucket
    classification: FeatureClassification
    row_counts: tuple[int, ...] = ()  # by category; empty for a dictionary guess


def classify_feature(
    feature: Feature,
    rules: RuleBook,
    bucket_tokens: BucketTokens | None = None,
    category_sizes: Sequence[int] = (),
    *,
    single_file: bool = False,
) -> TokenClassification:
    """Classify a hash bucket by its tokens, and any other feature by `rules`.

    `category_sizes` are the table's row counts in the order of CATEGORIES, and show whether `bucket_tokens` were
    counted over all rows. With `single_file`, the reason describes one file instead of a table.
    """
    column, block_classification = get_ember_column(feature.name), rules.judge(feature)
    if column is None or column.block is None:
        return block_classification, ()
    kind = column.block.kind
    if bucket_tokens is None:
        return _classify_from_dictionary(column, kind, block_classification, rules)
    counted_sizes = bucket_tokens.row_counts
    has_all_rows = not category_sizes or sum(counted_sizes) == sum(category_sizes)
    if bucket := bucket_tokens.buckets.get(feature.name):
        classification, tokens = _classify_from_counts(
            kind, bucket, counted_sizes, block_classification, rules, single_file
        )
        needs_coverage = not has_all_rows and kind in IMPORT_BLOCK_KINDS
        if needs_coverage and (reason := _find_low_coverage_reason(bucket, counted_sizes, category_sizes)):
            return _create_unknown(f"{classification.reason} {reason}"), tokens
        return classification, tokens
    if not has_all_rows:
        return _classify_from_dictionary(column, kind, block_classification, rules)
    reason = f"No name in {_describe_source(single_file)} falls into this bucket."
    if kind in IMPORT_BLOCK_KINDS:
        return _create_unknown(reason), ()
    return block_classification.replace_fields(reason=f"{block_classification.reason} {reason}"), ()


def format_feature_label(feature: Feature, tokens: Sequence[TokenShare]) -> str:
    """Return the display label of `feature`. That of a hash bucket names the leading `tokens`."""
    column = get_ember_column(feature.name)
    if not tokens or column is None or column.block is None:
        return describe_feature(feature)
    leading = [tokens[0], *(token for token in tokens[1:MAX_LABEL_TOKENS] if token.share >= 2 * MIN_REPORTED_SHARE)]
    names = [truncate_text(token.token, 48) for token in leading]
    if tokens[0].guessed:
        listing = "perhaps " + " or ".join(names)
    else:
        has_other_tokens = sum(token.share for token in leading) < 1 - MIN_REPORTED_SHARE
        listing = ", ".join(names) + (" and others" if has_other_tokens else "")
    return f"{column.title.partition(', hash bucket')[0]}: {listing} (bucket {column.number})"


def _classify_from_counts(
    kind: BlockKind,
    bucket: Bucket,
    category_sizes: tuple[int, ...],
    block_classification: FeatureClassification,
    rules: RuleBook,
    single_file: bool,
) -> TokenClassification:
    """Weight each token by its variance: a model cannot read a token that every row has from the bucket."""
    row_counts = [sum(token.row_counts) for token in bucket.tokens]
    is_quantity = kind in _QUANTITY_BLOCK_KINDS
    weights = [count * (1 if is_quantity else 1 - count / (sum(category_sizes) + 1)) for count in row_counts]
    unlisted_weight = max(0, bucket.occurrence_count - sum(row_counts))
    total_weight = sum(weights) + unlisted_weight
    tokens = [
        _WeightedToken(
            token.token,
            weight / total_weight,
            classify_counted_token(kind, token, rules, single_file) or block_classification,
            token.row_counts,
        )
        for token, weight in zip(bucket.tokens, weights, strict=True)
    ]
    tokens.sort(key=lambda token: -token.share)
    unlisted_classification = _create_unknown("") if kind in IMPORT_BLOCK_KINDS else block_classification
    shares, bears_on_security = _combine_tokens(
        [*tokens, _WeightedToken("", unlisted_weight / total_weight, unlisted_classification)]
    )
    concept = find_majority_concept(shares)

    listing = ", ".join(
        f"{_format_token(kind, token.token)} ({token.share:.0%}, {token.classification.concept})"
        for token in [token for token in tokens[:3] if token.share >= MIN_REPORTED_SHARE] or tokens[:1]
    )
    sentences = [f"In {_describe_source(single_file)} the bucket is filled by {listing}."]
    if concept is not Concept.UNKNOWN:
        sentences += [token.classification.reason for token in tokens if token.classification.concept is concept][:1]
    elif max(shares.values()) <= 0.5:
        sentences.append("No concept has a majority, so its importance is split among them.")
    else:
        sentences.append("Most of it is names that the rules do not know, or that are too rare to be listed.")
    grade = Grade.NONE if shares.keys() == {Concept.UNKNOWN} else Grade.INFERRED
    reason = " ".join(filter(None, sentences))
    classification = FeatureClassification.from_shares(shares, grade, reason, bears_on_security)
    return classification, _build_token_shares(kind, tokens, category_sizes)


@lru_cache(1 << 15)
def classify_counted_token(
    kind: BlockKind, token: TokenCount, rules: RuleBook, single_file: bool
) -> FeatureClassification | None:
    """An import is packing in the rows where a stub lists it, and is not packing in rows known to be unpacked."""
    classification = classify_token(kind, token.token, rules)
    if classification is None or kind is not BlockKind.FUNCTIONS:
        return classification
    row_count, rule_shares = sum(token.row_counts), classification.concept_shares
    # From each other library, a packer keeps one import that the payload also has.
    is_stub_import = token.token.startswith(STUB_LIBRARY_PREFIX) or 2 * token.stub_row_count > row_count
    stub_count = token.stub_row_count if is_stub_import else 0
    if not stub_count and Concept.PACKING not in rule_shares:
        return classification
    unpacked_shares = normalise_weights(
        {concept: share * (concept is not Concept.PACKING) for concept, share in rule_shares.items()}
    )
    unpacked_count = sum(token.row_counts[code] for code in _UNPACKED_CATEGORY_CODES) if unpacked_shares else 0
    shares = _average_shares(
        [
            ({Concept.PACKING: 1.0}, stub_count),
            (unpacked_shares, unpacked_count),
            (rule_shares, row_count - stub_count - unpacked_count),
        ]
    )
    reason = f"{truncate_text(token.token)} is in {row_count:,} rows, and in {stub_count:,} an unpacking stub lists it."
    return FeatureClassification.from_shares(
        shares, classification.grade, "" if single_file else reason, classification.bears_on_security
    )


def _classify_from_dictionary(
    column: EmberColumn, kind: BlockKind, block_classification: FeatureClassification, rules: RuleBook
) -> TokenClassification:
    """Common tokens label the bucket but never classify it, because any other token can collide with them."""
    names = get_common_tokens(column)
    tokens = [
        _WeightedToken(name, 1 / len(names), classify_token(kind, name, rules) or block_classification)
        for name in names
    ]
    reason = "The data hold no names for this bucket; EMBER's JSONL or the files would."
    if tokens:
        guesses = ", ".join(truncate_text(name) for name in names[:4])
        reason = f"As a guess, these common names would fall into it: {guesses}. {reason}"
    if kind not in IMPORT_BLOCK_KINDS:
        classification = block_classification.replace_fields(reason=f"{block_classification.reason} {reason}")
    elif any(Concept.PACKING in token.classification.concept_shares for token in tokens):
        # Packing labels may be inferred from this bucket, so a packing share exempts it from the association test.
        shares = {Concept.UNKNOWN: 0.75, Concept.PACKING: 0.25}
        classification = FeatureClassification.from_shares(shares, Grade.NONE, reason)
    else:
        classification = _create_unknown(reason)
    return classification, _build_token_shares(kind, tokens, ())


def _find_low_coverage_reason(
    bucket: Bucket, counted_sizes: Sequence[int], category_sizes: Sequence[int]
) -> str | None:
    """Return why the rows whose tokens were counted are not representative of the table, or None."""
    for suffix, class_name in (("B", "benign"), ("M", "malicious")):
        counted_count, row_count = (
            sum(size for category, size in zip(CATEGORIES, sizes, strict=True) if category.endswith(suffix))
            for sizes in (counted_sizes, category_sizes)
        )
        if counted_count < min(row_count, MIN_FILES):
            return (
                f"But the names come from only {counted_count:,} of the {row_count:,} {class_name} rows, too few to "
                "represent them."
            )
    if bucket.occurrence_count < MIN_FILES:
        return "But the names come from some of the rows only, and too few of those fill it."
    return None


def _combine_tokens(tokens: Sequence[_WeightedToken]) -> tuple[dict[Concept, float], bool]:
    """Return the concept shares of a bucket, and whether most of its behavioural weight bears on security."""
    shares = _average_shares([(token.classification.concept_shares, token.share) for token in tokens])
    # A small share is uninformative, and a small packing share would exempt the bucket from the association test.
    shares = _average_shares(
        [
            ({concept if share >= MIN_REPORTED_SHARE else Concept.UNKNOWN: 1.0}, share)
            for concept, share in shares.items()
        ]
    )
    security_balance = sum(
        token.share * (1 if token.classification.bears_on_security else -1)
        for token in tokens
        if token.classification.verdict is Verdict.BEHAVIOUR
    )
    return shares, security_balance > 0


def _average_shares(weighted_shares: Sequence[tuple[Mapping[Concept, float], float]]) -> dict[Concept, float]:
    totals: defaultdict[Concept, float] = defaultdict(float)
    for shares, weight in weighted_shares:
        for concept, share in shares.items():
            totals[concept] += weight * share
    return normalise_weights(totals)


def _build_token_shares(
    kind: BlockKind, tokens: Sequence[_WeightedToken], category_sizes: tuple[int, ...]
) -> tuple[TokenShare, ...]:
    return tuple(
        TokenShare(
            token=_format_token(kind, token.token),
            concept=token.classification.concept,
            share=token.share,
            presence={
                category: count / size
                for category, count, size in zip(CATEGORIES, token.row_counts, category_sizes, strict=False)
                if size
            },
            guessed=not category_sizes,
        )
        for token in tokens[:MAX_REPORTED_TOKENS]
    )


def _format_token(kind: BlockKind, token: str) -> str:
    if kind is BlockKind.RICH and token.isdecimal():
        product, build = divmod(int(token), 1 << 16)
        return f"{PRODUCTS.get(product, f'tool {product}')} build {build}"
    return truncate_text(token, 120) or "(no name)"


def _describe_source(single_file: bool) -> str:
    return "this file" if single_file else "these data"


@lru_cache(16)
def _create_unknown(reason: str) -> FeatureClassification:
    return FeatureClassification.from_concept(Concept.UNKNOWN, Grade.NONE, reason)
