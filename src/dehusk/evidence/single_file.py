"""Classify the features of a single file, for which there are no table statistics."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from dehusk.core.dataset import BucketTokens
from dehusk.core.feature import Feature
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.evidence.hash_buckets import classify_feature
from dehusk.evidence.located.excerpts import create_field_excerpts
from dehusk.evidence.located.hit_counts import normalise_weights
from dehusk.evidence.located.observe import observe
from dehusk.evidence.pair_concepts import choose_unpacked_concept
from dehusk.features.ember.columns import get_ember_column
from dehusk.features.ember.common_names import get_common_tokens
from dehusk.features.ember.locator import is_import_bucket
from dehusk.rules.book import RuleBook
from dehusk.runtime.isolation import Failure, map_isolated
from dehusk.schema.findings import FeatureClassification, Finding, TokenShare
from dehusk.schema.observations import Excerpt, Observation

MAX_LOCATED_FEATURES = 200
MAX_GUESSED_TOKENS = 4
_PACKED_FILE_REASON = (
    "The file is packed, which hides the program's own imports, code and strings, so what is missing or left over "
    "shows nothing of what it does."
)


class ExtractedFile(NamedTuple):
    sample: Sample
    sha256: str
    packed: bool | None
    bucket_tokens: BucketTokens | None


class ClassifiedFeature(NamedTuple):
    classification: FeatureClassification
    tokens: tuple[TokenShare, ...]
    observation: Observation | None


def classify_file_features(
    features: Sequence[Feature],
    values: Sequence[Sequence[object]],
    contributions: Sequence[float],
    files: Sequence[ExtractedFile],
    rules: RuleBook,
) -> list[ClassifiedFeature]:
    """Classify each of `features` in the first of `files`, or in the second, its reference, if only that has it.

    `values` is (files, features). `features` and their `contributions` are in descending magnitude: only the first
    MAX_LOCATED_FEATURES of each file are located.
    """
    presence = [list(map(bool, file_values)) for file_values in values]
    holders = [int(not is_present and presence[-1][index]) for index, is_present in enumerate(presence[0])]
    observed = []
    for file_index, file in enumerate(files):
        held = [
            feature
            for index, feature in enumerate(features)
            if holders[index] == file_index and presence[file_index][index]
        ]
        observed.append(
            observe(
                held[:MAX_LOCATED_FEATURES], [file.sample] if held else [], rules=rules, workers=1, single_file=True
            )
        )
    are_unpacked = all(file.packed is False for file in files)
    results = []
    for index, (feature, holder) in enumerate(zip(features, holders, strict=True)):
        is_present = presence[holder][index]
        classification, tokens = classify_feature(feature, rules, files[holder].bucket_tokens, single_file=True)
        observation = observed[holder].observations.get(feature.name)
        if is_import_bucket(feature) and not tokens:
            classification = _classify_empty_bucket(feature)
        classification = observed[holder].judgements.get(feature.name, classification)
        if files[holder].packed:
            classification = _reclassify_for_packed_file(feature, classification, is_present, observation)
        elif holder and files[0].packed and classification.verdict is Verdict.BEHAVIOUR:
            classification = FeatureClassification.from_concept(Concept.PACKING, Grade.INFERRED, _PACKED_FILE_REASON)
        # Without a reference, a contribution towards benign can mean that the file is not packed.
        elif (
            are_unpacked
            and Concept.PACKING in classification.concept_shares
            and (files[1:] or contributions[index] > 0)
        ):
            classification = _withdraw_packing(feature, classification)
        results.append(ClassifiedFeature(classification, tokens, observation))
    return results


def collect_excerpts(findings: Sequence[Finding], file: ExtractedFile) -> list[Excerpt | None]:
    """Return, for each finding, its first hit, else the bytes of `file` that store its field, else None."""
    fields = [(finding.feature, [token.token for token in finding.tokens]) for finding in findings]
    ((_, result),) = map_isolated(partial(create_field_excerpts, file.sample, file.sha256), [fields], workers=1)
    field_excerpts = [None] * len(findings) if isinstance(result, Failure) else result
    return [
        finding.observation.excerpts[0] if finding.observation and finding.observation.excerpts else field_excerpt
        for finding, field_excerpt in zip(findings, field_excerpts, strict=True)
    ]


def _withdraw_packing(feature: Feature, classification: FeatureClassification) -> FeatureClassification:
    shares = normalise_weights({**classification.concept_shares, Concept.PACKING: 0})
    return FeatureClassification.from_shares(
        shares or {choose_unpacked_concept(feature): 1.0},
        classification.grade,
        f"{classification.reason} But static inspection finds no packer here.",
        classification.bears_on_security,
    )


def _reclassify_for_packed_file(
    feature: Feature, classification: FeatureClassification, is_present: bool, observation: Observation | None
) -> FeatureClassification:
    """In a packed file, a feature is behaviour only if its bytes are visible outside the payload."""
    if is_import_bucket(feature):
        if is_present and classification.concept is Concept.TOOLCHAIN:
            return classification
        return FeatureClassification.from_concept(Concept.PACKING, Grade.INFERRED, _PACKED_FILE_REASON)
    is_invisible = not is_present or bool(observation and observation.hits and observation.withheld)
    hidden_shares = {
        concept: share
        for concept, share in classification.concept_shares.items()
        if concept.verdict is Verdict.BEHAVIOUR and (is_invisible or concept is Concept.API)
    }
    if not hidden_shares or classification.grade is Grade.OBSERVED:
        return classification
    shares = {
        concept: share for concept, share in classification.concept_shares.items() if concept not in hidden_shares
    }
    shares[Concept.PACKING] = shares.get(Concept.PACKING, 0) + sum(hidden_shares.values())
    return FeatureClassification.from_shares(shares, Grade.INFERRED, f"{classification.reason} {_PACKED_FILE_REASON}")


def _classify_empty_bucket(feature: Feature) -> FeatureClassification:
    column = get_ember_column(feature.name)
    reason = "None of this file's names falls into this bucket, and one file cannot show which the model misses."
    if column and (guesses := get_common_tokens(column)[:MAX_GUESSED_TOKENS]):
        reason += f" As a guess: {', '.join(guesses)}."
    return FeatureClassification.from_concept(Concept.UNKNOWN, Grade.NONE, reason)
