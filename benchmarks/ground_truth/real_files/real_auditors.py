"""dehusk and its peers. Each returns a conclusion, a leading concept and the outcome of a limit on artifacts.

The peers return importances by column. dehusk's rules classify the column names, and the importances are summed by
concept. Columns of unknown meaning are ignored for a peer, which can only help it. SHAP and permutation importance
cannot call a model of bytes, and have no answer for it.
"""

import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
from real_cases import Case

import dehusk
from dehusk.core.taxonomy import Concept, Verdict

LIMIT = 0.5


class Answer(NamedTuple):
    conclusion: str
    concept: str | None
    gate: str
    details: str


def audit_with_dehusk(case: Case) -> Answer:
    options = {"runs": 1, "workers": 1, "max_artifact_reliance": LIMIT}
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory) / "manifest.csv"
        case.rows.to_csv(manifest, index=False)
        if flag_bytes := case.key.scenario.flag_bytes:
            result = dehusk.audit(
                manifest,
                lambda files: [float(flag_bytes(content)) for content in files],
                model_input="bytes",
                features=case.key.feature_set,
                **options,
            )
        else:
            table, names = pd.concat([case.rows.drop(columns="path"), case.inputs], axis=1), list(case.inputs)
            is_rescaled = case.key.scenario.scale != "probability"
            model = (lambda rows: case.score_rows(rows[names])) if is_rescaled else case.estimator
            result = dehusk.audit(table, model, files=manifest, threshold=case.threshold, **options)
    summary = result.summary
    findings = "; ".join(f"{finding.feature} ({finding.concept}, {finding.grade})" for finding in result.findings[:3])
    details = f"{summary.sentence} {summary.certainty} Findings: {findings}"
    return Answer(summary.conclusion, summary.leading_concept, result.limit.outcome, details)


def audit_with_trustee(case: Case) -> Answer:
    from trustee import ClassificationTrustee

    matrix = np.nan_to_num(case.inputs.to_numpy())
    # trustee asks only about audited rows, so a lookup serves models of bytes too.
    predictions = dict(zip((row.tobytes() for row in matrix), case.predict_audited_rows().astype(int), strict=True))
    expert = SimpleNamespace(
        predict=lambda rows: np.array([predictions[row.tobytes()] for row in np.asarray(rows, np.float32)])
    )
    np.random.seed(0)  # noqa: NPY002 (the peer draws from the global state)
    peer = ClassificationTrustee(expert=expert)
    # Its default sample of 50% suits these small tables; the paper's 10% would leave a student about 9 rows.
    peer.fit(matrix, case.rows.label.to_numpy(), num_iter=5, num_stability_iter=3, samples_size=0.5)
    return _conclude_from_importances(case, np.arange(matrix.shape[1]), peer.explain()[1].feature_importances_)


def audit_with_shap(case: Case) -> Answer | None:
    import shap

    if case.estimator is None:
        return None
    matrix = case.inputs.to_numpy()
    if case.key.model_kind != "logistic" and case.key.scenario.scale == "probability":
        values = shap.TreeExplainer(case.estimator).shap_values(matrix, check_additivity=False)
        values = (values if values.ndim == 2 else values[..., 1])[:, case.used_columns]
    else:
        used = np.nan_to_num(matrix[:, case.used_columns])
        explainer = shap.PermutationExplainer(lambda rows: _score_used_columns(case, rows), used[:20], seed=0)
        values = explainer(used, max_evals=2 * used.shape[1] + 1, silent=True).values
    return _conclude_from_importances(case, case.used_columns, np.abs(values).mean(axis=0))


def audit_with_permutation(case: Case) -> Answer | None:
    from sklearn.inspection import permutation_importance

    if case.estimator is None:
        return None
    result = permutation_importance(
        case.estimator,
        case.inputs.to_numpy()[:, case.used_columns],
        case.rows.label.to_numpy(),
        scoring=lambda _, rows, labels: np.mean((_score_used_columns(case, rows) >= case.threshold) == labels),
        n_repeats=3,
        random_state=0,
    )
    return _conclude_from_importances(case, case.used_columns, result.importances_mean)


def _score_used_columns(case: Case, rows: np.ndarray) -> np.ndarray:
    matrix = np.zeros((len(rows), case.inputs.shape[1]), np.float32)
    matrix[:, case.used_columns] = rows
    return case.score_rows(matrix)


def _conclude_from_importances(case: Case, columns: np.ndarray, importances: np.ndarray) -> Answer:
    names, totals = list(case.inputs.columns[columns[importances > 0]]), Counter()
    for finding, importance in zip(dehusk.inspect(names) if names else (), importances[importances > 0], strict=True):
        totals[finding.concept] += float(importance)
    del totals[Concept.UNKNOWN]
    if not totals:
        return Answer("undecided", None, "uncertain", "")
    artifact_total = sum(total for concept, total in totals.items() if concept.verdict is Verdict.ARTIFACT)
    conclusion, gate = ("artifact", "exceeded") if artifact_total > LIMIT * totals.total() else ("behaviour", "within")
    details = ", ".join(f"{concept} {total / totals.total():.0%}" for concept, total in totals.most_common(3))
    return Answer(conclusion, totals.most_common(1)[0][0], gate, details)


AUDITORS = {
    "dehusk": audit_with_dehusk,
    "trustee": audit_with_trustee,
    "SHAP": audit_with_shap,
    "permutation": audit_with_permutation,
}
