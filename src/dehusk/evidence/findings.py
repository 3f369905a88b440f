"""Build the findings for a model's important features, from the files, the table and the names, in that precedence."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.condition import SplitCondition
from dehusk.core.feature import Family, Feature
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept, Grade
from dehusk.core.text import format_count
from dehusk.evidence.associations import compute_feature_profile
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.equivalents import classify_equivalents, find_equivalents, select_equivalents_to_locate
from dehusk.evidence.families import stitch
from dehusk.evidence.hash_buckets import format_feature_label
from dehusk.evidence.located.observe import observe
from dehusk.evidence.located.table_values import TableValues
from dehusk.evidence.pair_concepts import PairClassifier
from dehusk.features.descriptions import describe_feature
from dehusk.runtime.threads import map_in_threads
from dehusk.schema.findings import (
    FeatureClassification,
    Finding,
    NgramFamily,
    ProxyFeature,
    TokenShare,
    find_majority_concept,
)
from dehusk.schema.observations import FileCoverage

MIN_PROXY_CORRELATION = 0.8  # the absolute phi coefficient from which one column is a proxy for another
# For each candidate feature.
MAX_REPORTED_PROXIES = 12
MAX_LOCATED_PROXIES = 3
MAX_STITCHED_PROXIES = 200
MIN_CONTRIBUTION = 0.005  # of the mean score gap; a surrogate's feature with less is not used by the model
MIN_PROXY_FOR_CORRELATION = 0.2  # the absolute phi coefficient of such a feature and the finding named in `proxy_for`

type Proxies = dict[int, float]  # the correlation of each proxy, by table column, the strongest first


@dataclass(frozen=True)
class CandidateFeature:
    """A feature to build a finding for: one that contributes to the model's scores, or that a surrogate splits on."""

    condition: SplitCondition
    importance: float | None = None
    run_count: int = 0
    direction_score: float | None = None  # positive if the model, or else the tree, treats the condition as malicious
    contribution: float | None = None  # its share of the mean score gap; None if the model cannot be called
    # (pairs,) each: the table rows of the pairs in which the column contributes, and a positive weight for each pair.
    flagged_rows: Array | None = None
    unflagged_rows: Array | None = None
    pair_weights: Array | None = None


@dataclass(frozen=True)
class Evidence:
    findings: tuple[Finding, ...]  # in the order of the candidates
    families: tuple[NgramFamily, ...]
    coverage: FileCoverage | None  # None without sample files
    concepts: dict[int, Concept]  # of every table column, updated from the findings
    groups: dict[str, list[int]]  # the table columns of each proxy group, by the name of its representative
    pair_classifier: PairClassifier = field(repr=False)

    def classify_pairs(
        self, flagged_rows: Array, unflagged_rows: Array, rng: np.random.Generator, columns: Array | None = None
    ) -> dict[int, Array]:
        """Return (pairs,) indices into `list(Concept)`, by table column, for the columns that depend on the pair.

        Every other column has its entry of `concepts`. `flagged_rows` and `unflagged_rows` are (pairs,) table rows.
        A column with mixed shares is split among the pairs in those proportions, with `rng`. `columns` limits the
        table columns to classify.
        """
        requested = list(self.concepts) if columns is None else columns.tolist()
        return self.pair_classifier.classify_pairs(flagged_rows, unflagged_rows, rng, self.concepts, requested)


def create_finding(
    feature: Feature, classification: FeatureClassification, tokens: Sequence[TokenShare] = (), **fields: object
) -> Finding:
    """Return the finding for `feature`. `tokens` fill its hash bucket, and `fields` are further fields of Finding."""
    identity = {"feature": feature.name, "label": format_feature_label(feature, tokens), "family": feature.family}
    return Finding.model_validate(dict(classification) | identity | {"tokens": tokens} | fields)


def build_findings(
    candidates: Sequence[CandidateFeature],
    classifier: ColumnClassifier,
    samples: Sequence[Sample] | None = None,
    *,
    workers: int | None = None,
    is_supplied: bool = False,
    library_fingerprints: Future[Array] | None = None,
) -> Evidence:
    """Build one finding for each of `candidates`, which have distinct columns and are in descending importance.

    With `samples`, the features are also located in those files, by `workers` processes (default: one for each core).
    Equivalent columns are classified as a group, unless the model `is_supplied`: no seed chose what that one reads.
    `library_fingerprints` is the pending result of `learn_library_fingerprints`, if the caller has started it.
    """
    dataset = classifier.dataset
    columns = [candidate.condition.column for candidate in candidates]
    correlation_sets = map_in_threads(
        lambda candidate: _correlate_columns(candidate.condition, classifier, columns), candidates
    )
    proxies_by_column = {column: proxies for column, (proxies, _) in zip(columns, correlation_sets, strict=True)}
    equivalents = {
        column: find_equivalents(column, {} if is_supplied else proxies)
        for column, proxies in proxies_by_column.items()
    }
    observed = None
    if samples is not None:
        features = _select_features_to_locate(proxies_by_column, equivalents, classifier)
        observed = observe(
            features,
            samples,
            rules=classifier.rules,
            table=TableValues.from_dataset(dataset, (feature.name for feature in features)),
            workers=workers,
            library_fingerprints=library_fingerprints.result() if library_fingerprints else None,
        )
    located = (
        {dataset.table.column_index[name]: value for name, value in observed.judgements.items()} if observed else {}
    )
    concepts = dict(classifier.concepts)
    for column, classification in located.items():
        if column not in proxies_by_column and concepts[column] is Concept.UNKNOWN:
            concepts[column] = classification.concept
    builds = observed.builds if observed and not is_supplied else {}
    group_classifications: dict[int, FeatureClassification] = {}
    for candidate, group in zip(candidates, equivalents.values(), strict=True):
        if group_classification := classify_equivalents(candidate.condition, group, located, classifier, builds):
            members = (column for column in group if classifier.concepts[column] is not Concept.LEAK)
            group_classifications = dict.fromkeys(members, group_classification) | group_classifications
    fixed_concepts = {column: classification.concept for column, classification in group_classifications.items()}
    concepts |= fixed_concepts | classifier.overridden_concepts
    located_shares = {column: classification.concept_shares for column, classification in located.items()}
    pair_classifier = PairClassifier(classifier, located_shares, fixed_concepts, observed)
    representatives = _assign_representatives(proxies_by_column)

    findings = []
    for candidate, column, (proxies, correlations) in zip(candidates, columns, correlation_sets, strict=True):
        feature = classifier.get_feature(column)
        named, tokens = classifier.classify_column(column)
        standalone = located.get(column, named)
        profile, associations = compute_feature_profile(dataset, candidate.condition, candidate.direction_score)
        classification = associations.reclassify_column(0, standalone, packing_inferred=classifier.packing_inferred)
        if group_classification := group_classifications.get(column):
            if group_classification.concept is not classification.concept or classification.grade is Grade.NONE:
                reason = f"{group_classification.reason} Taken alone: {classification.reason}"
                classification = group_classification.replace_fields(reason=reason)
        elif classification.grade is Grade.NONE:
            classification = _classify_from_proxies(proxies, concepts, classifier) or classification
        else:
            classification = _reclassify_from_pairs(candidate, classification, standalone, pair_classifier)
        finding = create_finding(
            feature,
            classification,
            tokens,
            dataset=dataset.source.name,
            importance=candidate.importance,
            contribution=candidate.contribution,
            proxy_for=_find_proxied_feature(candidate, candidates, correlations, classifier),
            runs=candidate.run_count,
            profile=profile,
            stand_ins=_describe_proxies(proxies, concepts, classifier),
            stand_in_count=len(proxies),
            group=dataset.table.columns[representatives[column]].name,
            observation=observed.observations.get(feature.name) if observed else None,
        )
        findings.append(classifier.overrides.apply_to_finding(finding))

    groups: dict[str, list[int]] = {}
    for column, finding in zip(columns, findings, strict=True):
        proxies = proxies_by_column[column]
        groups.setdefault(finding.group or finding.feature, []).extend([column, *proxies])
        concepts |= {proxy: finding.concept for proxy in proxies if concepts[proxy] is Concept.UNKNOWN}
    concepts |= fixed_concepts | classifier.overridden_concepts
    concepts |= {column: finding.concept for column, finding in zip(columns, findings, strict=True)}
    families = _build_ngram_families(findings, proxies_by_column, concepts, classifier)
    return Evidence(
        tuple(findings), families, observed.coverage if observed else None, concepts, groups, pair_classifier
    )


def _reclassify_from_pairs(
    candidate: CandidateFeature,
    classification: FeatureClassification,
    standalone: FeatureClassification,
    pair_classifier: PairClassifier,
) -> FeatureClassification:
    """Return the concept of `candidate` in the pairs where it contributes, as the decision shares count it.

    `classification` is its concept over the whole table, and `standalone` that before the association with packing.
    """
    if candidate.flagged_rows is None or candidate.unflagged_rows is None:
        return classification
    shares = pair_classifier.compute_mean_shares(
        candidate.condition.column, candidate.flagged_rows, candidate.unflagged_rows, candidate.pair_weights
    )
    if shares is None or (concept := find_majority_concept(shares)) is classification.concept:
        return classification
    if concept is standalone.concept and classification.concept is Concept.PACKING:
        reason = "Packing changes its presence, but the model's flags come from files where packing is not the cause."
        reason = f"{standalone.reason} {reason}"
        return FeatureClassification.from_shares(shares, standalone.grade, reason, standalone.bears_on_security)
    listing = ", ".join(f"{key} {share:.0%}" for key, share in shares.items() if share >= 0.05)
    if concept is Concept.PACKING:
        reason = f"Where it moves the model's score, packing adds or removes it ({listing})."
    elif classification.concept is Concept.PACKING and shares.get(Concept.PACKING, 0) < 0.5:
        reason = (
            f"It moves the model's score mostly through files that are not packed, so it is not packing ({listing})."
        )
    else:
        reason = f"In the files where it moves the model's score, it is {listing}."
    reason += f" Taken alone: {standalone.reason}"
    return FeatureClassification.from_shares(shares, Grade.MEASURED, reason, standalone.bears_on_security)


def _find_proxied_feature(
    candidate: CandidateFeature,
    candidates: Sequence[CandidateFeature],
    correlations: Array,
    classifier: ColumnClassifier,
) -> str | None:
    """For a surrogate's feature that the model does not use, name the most correlated feature that the model does.

    `correlations` is (candidates,), in absolute value.
    """
    if not candidate.importance or candidate.contribution is None or abs(candidate.contribution) >= MIN_CONTRIBUTION:
        return None
    correlations = correlations * [(other.contribution or 0) >= MIN_CONTRIBUTION for other in candidates]
    if correlations.max() < MIN_PROXY_FOR_CORRELATION:
        return None
    return classifier.get_feature(candidates[int(correlations.argmax())].condition.column).name


def _correlate_columns(
    condition: SplitCondition, classifier: ColumnClassifier, columns: Sequence[int]
) -> tuple[Proxies, Array]:
    """Return the proxies of `condition`, and its (columns,) absolute correlation with the table columns `columns`."""
    sample = classifier.sample
    correlations = sample.compute_correlations(condition.evaluate_rows(classifier.dataset.table, sample.rows))
    matrix_columns = np.flatnonzero(np.abs(correlations) >= MIN_PROXY_CORRELATION)
    proxies: Proxies = {}
    for index in matrix_columns[np.argsort(-np.abs(correlations[matrix_columns]), kind="stable")].tolist():
        proxies.setdefault(int(sample.matrix.layout.sources[index]), round(float(correlations[index]), 6))
    proxies.pop(condition.column, None)
    magnitudes = np.zeros(len(classifier.dataset.table.columns))
    np.maximum.at(magnitudes, sample.matrix.layout.sources, np.abs(correlations))
    return proxies, magnitudes[columns]


def _describe_proxies(
    proxies: Proxies, concepts: dict[int, Concept], classifier: ColumnClassifier
) -> list[ProxyFeature]:
    described = []
    for column in list(proxies)[:MAX_REPORTED_PROXIES]:
        feature = classifier.get_feature(column)
        label = format_feature_label(feature, classifier.classify_column(column)[1])
        described.append(
            ProxyFeature(feature=feature.name, label=label, likeness=proxies[column], concept=concepts[column])
        )
    return described


def _assign_representatives(proxies_by_column: dict[int, Proxies]) -> dict[int, int]:
    """Map each column to the most important representative that it is a proxy for. The relation is not transitive."""
    representatives: dict[int, int] = {}
    for column, proxies in proxies_by_column.items():
        roots = (member for member, representative in representatives.items() if member == representative)
        related_roots = (root for root in roots if root in proxies or column in proxies_by_column[root])
        representatives[column] = next(related_roots, column)
    return representatives


def _select_features_to_locate(
    proxies_by_column: dict[int, Proxies], equivalents: dict[int, Proxies], classifier: ColumnClassifier
) -> list[Feature]:
    top_proxies = (proxy for proxies in proxies_by_column.values() for proxy in list(proxies)[:MAX_LOCATED_PROXIES])
    members = (
        member for group in equivalents.values() for member in select_equivalents_to_locate(list(group), classifier)
    )
    return [classifier.get_feature(column) for column in dict.fromkeys([*proxies_by_column, *top_proxies, *members])]


def _classify_from_proxies(
    proxies: Proxies, concepts: dict[int, Concept], classifier: ColumnClassifier
) -> FeatureClassification | None:
    # Leaks do not vote: any good predictor of the label correlates with a leak, without being one.
    voters = [column for column in proxies if concepts[column] not in (Concept.UNKNOWN, Concept.LEAK)]
    if not voters:
        return None
    votes = Counter(concepts[column] for column in voters)
    shares = {concept: count / len(voters) for concept, count in votes.most_common()}
    example = next(column for column in voters if concepts[column] == next(iter(shares)))
    reason = (
        f"Its name does not decide, but it is a proxy for {format_count(len(voters), 'classified column')}, such as "
        f"{describe_feature(classifier.get_feature(example))} "
        f"({concepts[example]}; correlation {abs(proxies[example]):.2f})."
    )
    if len({concept.verdict for concept in shares}) > 1:
        shares = {concept: share / 2 for concept, share in shares.items()} | {Concept.UNKNOWN: 0.5}
        reason += " They are part artifact and part behaviour, so they decide nothing."
    return FeatureClassification.from_shares(shares, Grade.MEASURED, reason)


def _build_ngram_families(
    findings: list[Finding],
    proxies_by_column: dict[int, Proxies],
    concepts: dict[int, Concept],
    classifier: ColumnClassifier,
) -> tuple[NgramFamily, ...]:
    """Stitch the n-grams within each proxy group, and return the runs that contain a finding, by importance."""
    table = classifier.dataset.table
    groups_by_name: dict[str, set[str | None]] = {}
    for finding, (column, proxies) in zip(findings, proxies_by_column.items(), strict=True):
        positive_proxies = [proxy for proxy, correlation in proxies.items() if correlation > 0]
        for member in [column, *positive_proxies[:MAX_STITCHED_PROXIES]]:
            groups_by_name.setdefault(table.columns[member].name, set()).add(finding.group)
    features = (classifier.get_feature(table.column_index[name]) for name in groups_by_name)
    ngrams = [feature for feature in features if feature.family is Family.NGRAM]
    importances = {finding.feature: finding.importance or 0.0 for finding in findings}
    families = [
        NgramFamily(
            hex=run.payload.hex(),
            decoded=run.decoded,
            members=run.members,
            concept=Counter(concepts[table.column_index[name]] for name in run.members).most_common(1)[0][0],
            importance=sum(importances.get(name, 0) for name in run.members),
            dataset=classifier.dataset.source.name,
        )
        for run in stitch(ngrams, lambda first, second: bool(groups_by_name[first] & groups_by_name[second]))
        if len(run.members) > 1 and importances.keys() & set(run.members)
    ]
    return tuple(sorted(families, key=lambda family: -family.importance))
