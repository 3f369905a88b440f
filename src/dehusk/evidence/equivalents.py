"""Classify a group of equivalent columns as a whole.

A trainer keeps an arbitrary one of several identical columns. If they kept separate verdicts, the seed would choose
the conclusion.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest

import numpy as np

from dehusk.core.condition import SplitCondition
from dehusk.core.feature import Family
from dehusk.core.taxonomy import Concept, Grade, Verdict
from dehusk.core.text import format_count
from dehusk.evidence.associations import MIN_CATEGORY_ROWS
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.features.descriptions import describe_feature
from dehusk.schema.findings import FeatureClassification, find_majority_concept

MIN_EQUIVALENT_CORRELATION = 0.98  # absolute phi; columns that are identical in the training rows reach it
MAX_LOCATED_EQUIVALENTS = 16
MIN_BUILD_ROWS = 10  # a rarer build would predict any column by chance
MIN_BUILD_CORRELATION = 0.8  # phi, from which bytes that a linker writes are a proxy for the toolchain
STRUCTURE_CONCEPTS = {Concept.METADATA, Concept.LAYOUT}
MAX_ACTION_SHARE = 0.1  # of a toolchain's group: the probability that a trainer keeps a column that names an action


def find_equivalents(column: int, proxies: Mapping[int, float]) -> dict[int, float]:
    """Return the correlations of `column` and its equivalents among `proxies`, by ascending table column."""
    equivalents = {proxy: phi for proxy, phi in proxies.items() if abs(phi) >= MIN_EQUIVALENT_CORRELATION}
    return dict(sorted((equivalents | {column: 1.0}).items()))


def select_equivalents_to_locate(group: Sequence[int], classifier: ColumnClassifier) -> list[int]:
    """Select members of `group` from each family and concept in turn, regardless of which member a model reads."""
    members_by_kind = defaultdict(list)
    for column in group:
        members_by_kind[classifier.get_feature(column).family, classifier.concepts[column]].append(column)
    interleaved = chain.from_iterable(zip_longest(*members_by_kind.values()))
    return list(islice((column for column in interleaved if column is not None), MAX_LOCATED_EQUIVALENTS))


def classify_equivalents(
    condition: SplitCondition,
    group: Mapping[int, float],
    located: Mapping[int, FeatureClassification],
    classifier: ColumnClassifier,
    builds: Mapping[int, str],
) -> FeatureClassification | None:
    """Return the classification of every column in `group`, or None if its classified members already agree.

    `group` comes from `find_equivalents` for the column of `condition`, and `located` holds the classifications from
    the files, by table column. `builds` describes the toolchain of each table row whose file shows it.
    """
    # Any good predictor of the label correlates with a leak, so leaks do not vote; nor do analysts' overrides, which
    # `dehusk report` must be able to withdraw.
    concepts = {
        column: located[column].concept if column in located else find_majority_concept(classifier.named_shares[column])
        for column in group
    }
    voters = {column: concept for column, concept in concepts.items() if concept not in (Concept.UNKNOWN, Concept.LEAK)}
    opening = f"It is one of {format_count(len(group), 'equivalent column')}, any of which a trainer could have kept."
    marked_builds, build_correlation = _correlate_with_builds(condition, classifier, builds)
    contrast = f"by toolchain: {'; '.join(marked_builds)} against the others"
    is_determined = len(group) > 1 and build_correlation >= MIN_EQUIVALENT_CORRELATION
    if is_determined and _is_toolchain_group(voters, len(group), located, classifier):
        reason = f"{opening} They separate the files {contrast}."
        return FeatureClassification.from_concept(Concept.TOOLCHAIN, Grade.MEASURED, reason)
    if build_correlation >= MIN_BUILD_CORRELATION and _is_linker_output(group, located, classifier):
        reason = f"A linker writes these bytes, and they separate the files {contrast} (phi {build_correlation:.2f})."
        return FeatureClassification.from_concept(Concept.TOOLCHAIN, Grade.MEASURED, reason)
    if len(set(voters.values())) < 2:
        return None

    def describe_member(column: int) -> str:
        return f"{describe_feature(classifier.get_feature(column))} ({voters[column]})"

    packing_correlation = _correlate_with_packing(condition, classifier)
    if abs(packing_correlation) >= MIN_EQUIVALENT_CORRELATION and Concept.PACKING in voters.values():
        # Packing removes whatever is present only in unpacked files, and replaces the headers, so those members
        # cannot contradict it. Behaviour in the packed rows can, unless packing varies within a class.
        is_confounded = not _has_packing_within_class(classifier)
        voters = {
            column: concept
            for column, concept in voters.items()
            if concept is Concept.PACKING
            or (is_confounded and concept.verdict is Verdict.BEHAVIOUR and group[column] * packing_correlation > 0)
        }
        if set(voters.values()) == {Concept.PACKING}:
            reason = f"{opening} They separate packed from unpacked rows, as {describe_member(min(voters))} does."
            return FeatureClassification.from_concept(Concept.PACKING, Grade.MEASURED, reason)
    elif observed_voters := {column: concept for column, concept in voters.items() if column in located}:
        voters = observed_voters
    examples = {concept.verdict: column for column, concept in reversed(voters.items())}
    if len(examples) > 1:
        artifact, behaviour = (describe_member(examples[verdict]) for verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR))
        reason = f"{opening} They include {artifact} and {behaviour}, which these data cannot tell apart."
        return FeatureClassification.from_concept(Concept.UNKNOWN, Grade.MEASURED, reason)
    concept = Counter(voters.values()).most_common(1)[0][0]
    example = next(column for column in voters if voters[column] is concept)
    basis = "The files show what they are" if example in located else "They take their most frequent concept"
    security = (located.get(example) or classifier.classify_column(example)[0]).bears_on_security
    reason = f"{opening} {basis}: {describe_member(example)}."
    return FeatureClassification.from_concept(concept, Grade.MEASURED, reason, security)


def _correlate_with_builds(
    condition: SplitCondition, classifier: ColumnClassifier, builds: Mapping[int, str]
) -> tuple[list[str], float]:
    """Return the builds whose rows are mostly on the rarer side of `condition`, and their phi coefficient with it."""
    rows = [row for row in classifier.sample.rows.tolist() if row in builds]
    if 2 * len(rows) < len(classifier.sample.rows):
        return [], 0.0
    names, codes, sizes = np.unique([builds[row] for row in rows], return_inverse=True, return_counts=True)
    is_met = condition.evaluate_rows(classifier.dataset.table, np.array(rows))
    is_rare_side = is_met if 2 * is_met.sum() <= len(rows) else ~is_met
    is_marked = (sizes >= MIN_BUILD_ROWS) & (2 * np.bincount(codes, is_rare_side) > sizes)
    if not is_marked.any():
        return [], 0.0
    return names[is_marked].tolist(), float(np.corrcoef(is_marked[codes], is_rare_side)[0, 1])


def _is_linker_output(
    group: Mapping[int, float], located: Mapping[int, FeatureClassification], classifier: ColumnClassifier
) -> bool:
    """Whether `group` has only byte or opcode n-grams, and the files show them in headers, tables and padding."""
    concepts = {located[column].concept for column in group if column in located}
    is_anonymous = all(classifier.get_feature(column).family in (Family.NGRAM, Family.OPCODE) for column in group)
    return is_anonymous and bool(concepts) and concepts <= STRUCTURE_CONCEPTS


def _is_toolchain_group(
    voters: Mapping[int, Concept],
    member_count: int,
    located: Mapping[int, FeatureClassification],
    classifier: ColumnClassifier,
) -> bool:
    """Whether the toolchain accounts for a group that it determines, whose classified members are `voters`.

    Each toolchain writes its own headers, messages and machine code, but no signature. A function or a command could
    be in any toolchain's files, so those count against it.
    """
    concepts = [
        concept
        for column, concept in voters.items()
        if column in located or classifier.get_feature(column).family is not Family.NGRAM
    ]
    action_count = sum(concept.verdict is Verdict.BEHAVIOUR and concept is not Concept.CODE for concept in concepts)
    if Concept.CERTIFICATE in concepts or action_count > MAX_ACTION_SHARE * member_count:
        return False
    is_structure = {*concepts} <= STRUCTURE_CONCEPTS
    return Concept.TOOLCHAIN in concepts or (is_structure and bool(concepts))


def _correlate_with_packing(condition: SplitCondition, classifier: ColumnClassifier) -> float:
    """Return the phi coefficient of `condition` and packing, over the sampled rows whose packing is known."""
    dataset, rows = classifier.dataset, classifier.sample.rows
    if (attribute := dataset.attributes.get("packed")) is None:
        return 0.0
    rows = rows[attribute.values[rows] >= 0]
    is_met, is_packed = condition.evaluate_rows(dataset.table, rows), attribute.values[rows] == 1
    is_constant = any(len(np.unique(values)) < 2 for values in (is_met, is_packed))
    return 0.0 if is_constant else float(np.corrcoef(is_met, is_packed)[0, 1])


def _has_packing_within_class(classifier: ColumnClassifier) -> bool:
    sizes = classifier.sample.category_sizes[:4].reshape(2, 2)  # (benign, malicious) by (unpacked, packed)
    return bool((sizes.min(axis=1) >= MIN_CATEGORY_ROWS).any())
