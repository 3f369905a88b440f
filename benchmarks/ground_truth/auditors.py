"""dehusk and its peers. Each returns a leading concept, or None, and whether it concludes `artifact`.

The peers return importances by column. dehusk's rules classify them, and the importances are summed by concept.
Columns of unknown meaning never lead for a peer, which can only help it.
"""

from collections import Counter

import numpy as np
from cases import Case

import dehusk
from dehusk.core.taxonomy import Concept, Verdict

AuditResult = tuple[str | None, bool]


def audit_with_dehusk(case: Case) -> AuditResult:
    names = list(case.inputs)
    summary = dehusk.audit(
        case.inputs, lambda rows: case.score_rows(rows[names]), label=case.labels, packed=case.packed
    ).summary
    return summary.leading_concept, summary.conclusion == "artifact"


def _conclude_from_importances(case: Case, importances: np.ndarray) -> AuditResult:
    totals = Counter()
    for finding, importance in zip(dehusk.inspect(list(case.inputs)), importances.clip(0), strict=True):
        totals[finding.concept] += importance
    del totals[Concept.UNKNOWN]
    if not totals.total():
        return None, False
    artifact_total = sum(total for concept, total in totals.items() if concept.verdict is Verdict.ARTIFACT)
    return totals.most_common(1)[0][0], artifact_total > totals.total() / 2


def audit_with_trustee(case: Case) -> AuditResult:
    from trustee import ClassificationTrustee

    np.random.seed(0)  # noqa: NPY002 (the peer draws from the global state)
    peer = ClassificationTrustee(expert=case)
    peer.fit(case.inputs.to_numpy(), case.labels, num_iter=20, num_stability_iter=10, samples_size=0.1)
    return _conclude_from_importances(case, peer.explain()[1].feature_importances_)


def audit_with_shap(case: Case) -> AuditResult:
    import shap

    rows = case.inputs.to_numpy()[:, case.input_indices]
    if case.model_kind == "logistic":
        values = shap.LinearExplainer(case.estimator, rows).shap_values(rows)
    elif case.model_kind == "network":
        explainer = shap.PermutationExplainer(lambda x: case.estimator.predict_proba(x)[:, 1], rows[-20:], seed=0)
        values = explainer(rows[:60], max_evals=2 * rows.shape[1] + 1, silent=True).values
    else:
        values = shap.TreeExplainer(case.estimator).shap_values(rows[:300], check_additivity=False)
    importances = np.zeros(case.inputs.shape[1])
    importances[case.input_indices] = np.abs(values if values.ndim == 2 else values[..., 1]).mean(axis=0)
    return _conclude_from_importances(case, importances)


def audit_with_permutation(case: Case) -> AuditResult:
    from sklearn.inspection import permutation_importance

    rows = case.inputs.to_numpy()[:1000, case.input_indices]
    result = permutation_importance(case.estimator, rows, case.labels[:1000], n_repeats=3, random_state=0)
    importances = np.zeros(case.inputs.shape[1])
    importances[case.input_indices] = result.importances_mean
    return _conclude_from_importances(case, importances)


AUDITORS = {
    "dehusk": audit_with_dehusk,
    "trustee": audit_with_trustee,
    "SHAP": audit_with_shap,
    "permutation": audit_with_permutation,
}
