"""Synthetic tables, each with a model whose cause is known by construction.

A scenario plants a margin, from which the labels are drawn, and says which columns the model may read. The model is
trained on other rows of the same kind. The auditors get all columns.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from columns import ARTIFACTS, BEHAVIOURS, NAMES, NUMERIC_COLUMNS, make_random_ngram_names

ROW_COUNT = 2000  # audited; as many again train the model
STEEPNESS = 4


class TableBuilder:
    """Build columns that are noisy copies of latent boolean causes. Unused column names get unrelated values."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.columns: dict[str, np.ndarray] = {}
        self.unused_names = {concept: list(rng.permutation(names)) for concept, names in NAMES.items()}
        self.packed = self.draw_flags(rng.uniform(0.3, 0.6))
        self.unread_columns: set[str] = set()  # not inputs of the model

    def draw_flags(self, probability) -> np.ndarray:
        return self.rng.random(2 * ROW_COUNT) < probability

    def choose_concepts(self, concepts, count=1) -> list[str]:
        return self.rng.choice(concepts, count, replace=False).tolist()

    def add_noisy_copies(self, concept: str, cause: np.ndarray, copies: int = 1, noise: float = 0.02) -> np.ndarray:
        """Add `copies` columns equal to `cause` with flip probability `noise`; return their mean scaled to [-1, 1]."""
        noisy_copies = []
        for _ in range(min(copies, len(self.unused_names[concept]))):
            noisy_copies.append(cause ^ self.draw_flags(noise))
            jitter = self.rng.normal(0, 0.2, len(cause)) if concept in NUMERIC_COLUMNS else 0
            self.columns[str(self.unused_names[concept].pop())] = (
                noisy_copies[-1] * (1.5 if concept in NUMERIC_COLUMNS else 1) + jitter
            )
        return 2 * np.mean(noisy_copies, axis=0) - 1

    def add_signal(self, concept: str, max_causes: int = 3) -> np.ndarray:
        """Add up to `max_causes` independent causes of `concept`; return their margin with unit variance."""
        if concept == "packing":
            return _standardise(self.add_noisy_copies(concept, self.packed, self.rng.integers(1, 4)))
        total = 0
        for _ in range(self.rng.integers(1, min(max_causes, len(self.unused_names[concept]) // 2) + 1)):
            sign = 1 if concept in BEHAVIOURS else self.rng.choice([-1, 1])
            total += sign * self.add_noisy_copies(
                concept, self.draw_flags(self.rng.uniform(0.35, 0.65)), self.rng.integers(1, 3)
            )
        return _standardise(total)

    def add_unread_proxies(self, concept: str, cause: np.ndarray, copies: int, noise: float) -> None:
        before = set(self.columns)
        self.add_noisy_copies(concept, cause, copies, noise)
        self.unread_columns |= set(self.columns) - before

    def build_table(self) -> pd.DataFrame:
        for concept, names in self.unused_names.items():
            while names:
                self.add_noisy_copies(concept, self.draw_flags(self.rng.uniform(0.05, 0.5)), self.rng.integers(1, 4))
        self.columns |= {
            name: self.draw_flags(self.rng.uniform(0.05, 0.4)) for name in make_random_ngram_names(30, self.rng)
        }
        order = self.rng.permutation(list(self.columns)).tolist()
        return pd.DataFrame({name: self.columns[name].astype(np.float32) for name in order})


@dataclass
class GroundTruth:
    margin: np.ndarray
    causes: set[str]  # any of these is a correct leading concept
    behaviour_only: bool = False  # the model reads behaviour only
    has_packing_labels: bool = True
    unflagged_only: bool = False  # only benign rows that the model does not flag are audited


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def plant_one_artifact(builder: TableBuilder) -> GroundTruth:
    (concept,) = builder.choose_concepts(ARTIFACTS)
    return GroundTruth(builder.add_signal(concept), {concept})


def plant_one_behaviour(builder: TableBuilder) -> GroundTruth:
    (concept,) = builder.choose_concepts(BEHAVIOURS)
    return GroundTruth(builder.add_signal(concept), {concept})


def plant_mixture(builder: TableBuilder) -> GroundTruth:
    first, second, third = builder.choose_concepts(list(NAMES), 3)
    weights = 1, builder.rng.uniform(0.3, 0.55), builder.rng.uniform(0.1, 0.3)
    margin = sum(
        weight * builder.add_signal(concept) for weight, concept in zip(weights, (first, second, third), strict=True)
    )
    return GroundTruth(margin, {first})


def plant_interaction(builder: TableBuilder) -> GroundTruth:
    """Two columns of one concept matter only together, with a weaker main effect of another."""
    first, second = builder.choose_concepts([concept for concept in NAMES if concept != "packing"], 2)
    first_column, second_column = (
        builder.add_noisy_copies(first, builder.draw_flags(builder.rng.uniform(0.35, 0.5))) for _ in range(2)
    )
    return GroundTruth(_standardise(first_column * second_column) + 0.4 * builder.add_signal(second), {first})


def plant_many_proxies(builder: TableBuilder) -> GroundTruth:
    """The cause has dozens of proxy columns, most with names of unknown meaning."""
    first = builder.choose_concepts(("certificate", "text", "toolchain"))[0]
    second = builder.choose_concepts([concept for concept in NAMES if concept != first])[0]
    cause = builder.draw_flags(0.5)
    margin = builder.add_noisy_copies(first, cause, 8)
    builder.columns |= {name: cause ^ builder.draw_flags(0.02) for name in make_random_ngram_names(30, builder.rng)}
    return GroundTruth(_standardise(margin) + 0.5 * builder.add_signal(second, 1), {first})


def plant_redundant_pair(builder: TableBuilder) -> GroundTruth:
    """Either of two artifacts is sufficient, so removing one changes little."""
    first, second = builder.choose_concepts([concept for concept in ARTIFACTS if concept != "packing"], 2)
    cause = builder.draw_flags(0.5)
    either = np.maximum(builder.add_noisy_copies(first, cause, 3), builder.add_noisy_copies(second, cause, 3))
    return GroundTruth(
        _standardise(either) + 0.25 * builder.add_signal(builder.choose_concepts(BEHAVIOURS)[0], 1), {first, second}
    )


def plant_unread_proxy(builder: TableBuilder) -> GroundTruth:
    """A column that the model never reads correlates with its prediction more than any input does."""
    first, second = builder.choose_concepts([concept for concept in NAMES if concept != "packing"], 2)
    margin = _standardise(sum(builder.add_noisy_copies(first, builder.draw_flags(0.5)) for _ in range(5)))
    builder.add_unread_proxies(second, margin > 0, 2, builder.rng.uniform(0.02, 0.1))
    return GroundTruth(margin, {first})


def plant_absent_imports(builder: TableBuilder) -> GroundTruth:
    """The model sees packing only in that packed files lack imports which unpacked files of both classes have."""
    builder.add_unread_proxies("packing", builder.packed, 6, 0.02)
    present = sum(
        builder.add_noisy_copies("api", builder.draw_flags(builder.rng.uniform(0.5, 0.9)) & ~builder.packed, noise=0)
        for _ in range(6)
    )
    return GroundTruth(_standardise(-np.minimum(present, -2)) * builder.rng.uniform(0.25, 0.5), {"packing"})


def plant_without_packing_labels(builder: TableBuilder) -> GroundTruth:
    truth = plant_mixture(builder)
    truth.has_packing_labels = False
    return truth


def plant_without_flagged_rows(builder: TableBuilder) -> GroundTruth:
    truth = plant_mixture(builder)
    truth.unflagged_only = True
    return truth


def plant_leak(builder: TableBuilder) -> GroundTruth:
    margin = builder.add_signal(builder.choose_concepts(list(NAMES))[0]) * 0.3
    is_detected = builder.draw_flags(0.5)
    builder.columns["vt_positives"] = is_detected * builder.rng.integers(3, 60, len(is_detected))
    return GroundTruth(margin + _standardise(is_detected * 1.0), {"leak"})


def plant_behaviour_only(builder: TableBuilder) -> GroundTruth:
    """Behaviour decides, and packing hides some of it. The data are as biased as real ones; the model is not."""
    (concept,) = builder.choose_concepts(BEHAVIOURS)
    malicious = builder.draw_flags(0.5)
    builder.packed = builder.draw_flags(
        np.where(malicious, builder.rng.uniform(0.5, 0.85), builder.rng.uniform(0.1, 0.4))
    )
    visible = np.where(builder.packed & (concept != "dynamic"), builder.rng.uniform(0.5, 1), 1)
    probability = np.where(malicious, builder.rng.uniform(0.5, 0.8), builder.rng.uniform(0.03, 0.1)) * visible
    margin = sum(builder.add_noisy_copies(concept, builder.draw_flags(probability), noise=0) for _ in range(5))
    builder.add_unread_proxies("packing", builder.packed, 3, 0.02)
    for artifact in builder.choose_concepts([name for name in ARTIFACTS if name != "packing"], 2):
        builder.add_unread_proxies(artifact, ~malicious, 3, builder.rng.uniform(0.02, 0.15))
    return GroundTruth(_standardise(margin), {concept}, behaviour_only=True)


SCENARIOS: list[Callable[[TableBuilder], GroundTruth]] = [
    *(
        plant_one_artifact,
        plant_one_artifact,
        plant_one_behaviour,
        plant_mixture,
        plant_mixture,
        plant_interaction,
        plant_many_proxies,
        plant_redundant_pair,
        plant_unread_proxy,
    ),
    *(
        plant_absent_imports,
        plant_without_packing_labels,
        plant_without_flagged_rows,
        plant_leak,
        plant_behaviour_only,
        plant_behaviour_only,
        plant_behaviour_only,
        plant_behaviour_only,
        plant_behaviour_only,
    ),
]


def _create_estimator(model_kind: str, seed: int):
    from lightgbm import LGBMClassifier
    from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from xgboost import XGBClassifier

    return {
        "xgboost": XGBClassifier(n_estimators=40, max_depth=4, n_jobs=1, random_state=seed),
        "lightgbm": LGBMClassifier(n_estimators=40, num_leaves=12, n_jobs=1, verbose=-1, random_state=seed),
        "logistic": LogisticRegression(alpha=20, max_iter=300),
        "forest": RandomForestClassifier(30, max_depth=7, max_features=0.3, random_state=seed),
        "extra trees": ExtraTreesClassifier(30, max_depth=7, max_features=0.3, random_state=seed),
        "network": MLPClassifier((24,), alpha=1, max_iter=80, learning_rate_init=0.01, random_state=seed),
    }[model_kind]


@dataclass
class Case:
    scenario: str
    model_kind: str
    truth: GroundTruth
    inputs: pd.DataFrame
    labels: np.ndarray
    packed: np.ndarray | None
    estimator: object
    input_indices: np.ndarray  # of the columns that the model reads

    def score_rows(self, rows) -> np.ndarray:
        return self.estimator.predict_proba(np.asarray(rows, np.float32)[:, self.input_indices])[:, 1]

    def predict(self, rows) -> np.ndarray:
        return (self.score_rows(rows) >= 0.5).astype(int)


def make_case(scenario: Callable[[TableBuilder], GroundTruth], model_kind: str, seed: int) -> Case | None:
    """Return the table and trained model of `scenario`, or None if `model_kind` cannot represent its cause."""
    if (scenario, model_kind) == (plant_interaction, "logistic"):
        return None
    builder = TableBuilder(np.random.default_rng(seed))
    truth = scenario(builder)
    table = builder.build_table()
    labels = builder.draw_flags(1 / (1 + np.exp(-STEEPNESS * truth.margin))).astype(int)
    behaviour = {name for concept in BEHAVIOURS for name in NAMES[concept]}
    input_indices = np.flatnonzero(
        [name in behaviour if truth.behaviour_only else name not in builder.unread_columns for name in table]
    )
    estimator = _create_estimator(model_kind, seed).fit(table.to_numpy()[ROW_COUNT:, input_indices], labels[ROW_COUNT:])
    rows = np.arange(ROW_COUNT)
    if truth.unflagged_only:
        rows = rows[
            (labels[rows] == 0) & (estimator.predict_proba(table.to_numpy()[:ROW_COUNT, input_indices])[:, 1] < 0.5)
        ]
    packed = builder.packed[rows] if truth.has_packing_labels else None
    return Case(
        scenario.__name__.removeprefix("plant_"),
        model_kind,
        truth,
        table.iloc[rows],
        labels[rows],
        packed,
        estimator,
        input_indices,
    )
