"""Turn a scenario into a case: the audited rows, and a model that was trained on other files."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from corpus import RARE_PROGRAM_COUNT, Part
from scenarios import Scenario, list_scenarios

import dehusk

MIN_BALANCED_ACCURACY = 0.85  # a model that has not learnt its labels has no known cause, and its case is skipped
VOCABULARY_THINNING = 8  # one in this many n-grams, strings and opcodes is kept, to save time
LOGISTIC_COLUMNS = 12


class CaseKey(NamedTuple):
    scenario: Scenario
    feature_set: str
    model_kind: str

    def __str__(self) -> str:
        return f"{self.scenario.name} | {self.feature_set} | {self.model_kind}"


@dataclass
class Case:
    key: CaseKey
    rows: pd.DataFrame  # path, sha256, label, packed and group
    inputs: pd.DataFrame
    estimator: Any  # None for a model of bytes
    used_columns: np.ndarray  # indices of the inputs that the scores depend on
    size_column: int
    max_file_bytes: int

    @property
    def threshold(self) -> float:
        return {"probability": 0.5, "margin": 0.0, "odds": 1.0}[self.key.scenario.scale]

    def score_rows(self, rows: Any) -> np.ndarray:
        """A rescaled model adds a term of the file size that moves its scores and never changes a prediction."""
        matrix, scale = np.asarray(rows, np.float32), self.key.scenario.scale
        probabilities = self.estimator.predict_proba(matrix)[:, 1]
        if scale == "probability":
            return probabilities
        margins = (
            6.0 * (probabilities >= 0.5) - 5.5 + 5 * np.minimum(matrix[:, self.size_column] / self.max_file_bytes, 1)
        )
        return margins if scale == "margin" else np.exp(margins)

    def predict_audited_rows(self) -> np.ndarray:
        if flag_bytes := self.key.scenario.flag_bytes:
            return np.array([flag_bytes(Path(path).read_bytes()) for path in self.rows.path])
        return self.score_rows(self.inputs) >= self.threshold


def list_case_keys(part: Part) -> Iterator[CaseKey]:
    """Unrestricted scenarios run with each of the part's kinds of model; the others take the kinds in turn."""
    for number, scenario in enumerate(list_scenarios(part)):
        for offset, feature_set in enumerate(scenario.feature_sets):
            kinds = part.model_kinds
            if scenario.flag_bytes:
                kinds = ("bytes",)
            elif scenario.columns:
                count = 2 if scenario.scale == "probability" else 1
                kinds = tuple(dict.fromkeys(kinds[(number + offset + step) % len(kinds)] for step in range(count)))
            yield from (CaseKey(scenario, feature_set, kind) for kind in kinds)


class CaseBuilder:
    """Builds the cases of one part. Each feature set is extracted once."""

    def __init__(self, part: Part, directory: Path, factors: pd.DataFrame) -> None:
        self._part, self._directory = part, directory
        self._factors = factors.assign(path=[str(directory / name) for name in factors.path], group=factors.program)
        self._extract_table = cache(self._extract_features)

    def build_case(self, key: CaseKey) -> Case | None:
        """Return the case, or None if its model has not learnt the labels."""
        scenario, factors, table = key.scenario, self._factors, self._extract_table(key.feature_set)
        seed = zlib.crc32(f"{self._part.index} {key}".encode()) >> 1
        labels = factors.eval(scenario.label).astype(int)
        is_audited = (factors.split == "audit") & self._select_population(scenario, np.random.default_rng(seed))
        is_visible = ~factors.packed | (scenario.label == "packed")  # packing hides the other factors
        estimator, used_columns = None, np.empty(0, int)
        size_column = table.columns.get_loc(
            "generic_fileSize" if key.feature_set == "packware" else "ember_general_size"
        )
        if not scenario.flag_bytes:
            pattern = re.compile(scenario.columns[key.feature_set] if scenario.columns else ".*")
            is_readable = np.array([bool(pattern.fullmatch(name)) for name in table])
            assert is_readable.any(), f"no column matches {pattern.pattern}"
            is_training = (factors.split == "train") & is_visible
            matrix = np.where(is_readable, table[is_training].to_numpy(), np.float32(0))
            estimator, used_columns = _train_estimator(key.model_kind, matrix, labels[is_training].to_numpy(), seed)
            if scenario.scale != "probability":
                used_columns = np.union1d(used_columns, [size_column])
        rows = factors.loc[is_audited, ["path", "sha256", "packed", "group"]].assign(label=labels[is_audited])
        rows = rows.astype({"packed": int})
        case = Case(key, rows, table[is_audited], estimator, used_columns, size_column, self._part.max_file_bytes)
        is_correct = (rows.label == case.predict_audited_rows())[is_visible[is_audited]]
        return case if is_correct.groupby(rows.label).mean().mean() >= MIN_BALANCED_ACCURACY else None

    def _select_population(self, scenario: Scenario, rng: np.random.Generator) -> pd.Series:
        program_count = self._factors.program.max() + 1
        if scenario.population == "paired":
            return pd.Series(True, self._factors.index)
        packed_count = {"unpacked": 0, "mixed": program_count // 2, "rarely packed": RARE_PROGRAM_COUNT}
        is_packed = rng.permutation(program_count) < packed_count[scenario.population]
        return self._factors.packed == is_packed[self._factors.program]

    def _extract_features(self, feature_set: str) -> pd.DataFrame:
        """Return the numeric columns of `feature_set`, with one row for each row of the factors."""
        manifest, path = self._directory / "all.csv", self._directory / f"{feature_set}.dehusk"
        if not path.exists():
            self._factors[["path"]].to_csv(manifest, index=False)
            vocabulary = self._choose_vocabulary() if feature_set == "packware" else None
            dehusk.extract(manifest, feature_set, vocabulary=vocabulary, out=path)
        dataset = dehusk.load(path)
        table = dataset.to_pandas().select_dtypes(["number", "bool"]).astype(np.float32)
        return table.set_axis(list(dataset.ids)).loc[self._factors.sha256].set_axis(self._factors.index)

    def _choose_vocabulary(self) -> list[str]:
        path = self._directory / "vocabulary.txt"
        if not path.exists():
            manifest, part = self._directory / "vocabulary.csv", self._part
            self._factors.query("split == 'train' and program % 2 == 0")[["path"]].to_csv(manifest, index=False)
            names = [
                name
                for name in dehusk.extract(manifest).feature_names
                if not name.startswith(("ngram_", "string_", "opcode_"))
                or zlib.crc32(name.encode()) % VOCABULARY_THINNING == 0
            ]
            names += [f"imp_{name.lower()}" for name in (part.planted_import, part.proxy_import, part.rare_import)]
            path.write_text("\n".join(dict.fromkeys([*names, f"string_{part.indicator.encode()!r}"])))
        return path.read_text().split("\n")


def _train_estimator(model_kind: str, matrix: np.ndarray, labels: np.ndarray, seed: int) -> tuple[Any, np.ndarray]:
    """Return an estimator fitted on all columns of `matrix`, and the indices of the columns that it uses."""
    from lightgbm import LGBMClassifier
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_selection import SelectKBest
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler
    from xgboost import XGBClassifier

    if model_kind == "logistic":
        varying_count = int((np.ptp(np.nan_to_num(matrix), axis=0) > 0).sum())
        selector = SelectKBest(k=min(LOGISTIC_COLUMNS, varying_count))
        imputer = SimpleImputer(strategy="constant", fill_value=0, keep_empty_features=True)
        classifier = LogisticRegression(alpha=0.1, max_iter=500)
        pipeline = make_pipeline(imputer, selector, MinMaxScaler(), classifier).fit(matrix, labels)
        return pipeline, selector.get_support(indices=True)
    estimator = {
        "xgboost": XGBClassifier(n_estimators=20, max_depth=3, min_child_weight=0.1, n_jobs=1, random_state=seed),
        "lightgbm": LGBMClassifier(
            n_estimators=20, num_leaves=6, learning_rate=0.3, min_child_samples=3, min_data_in_bin=1, n_jobs=1,
            verbose=-1, random_state=seed,
        ),
        "forest": RandomForestClassifier(20, max_depth=4, max_features=0.8, random_state=seed),
    }[model_kind].fit(matrix, labels)  # fmt: skip
    return estimator, np.flatnonzero(estimator.feature_importances_)
