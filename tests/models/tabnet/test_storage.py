import numpy as np
import pandas as pd
import pytest

pytest.importorskip("torch")

from dehusk.core.errors import InputError
from dehusk.data.loading import load
from dehusk.models.supplied.loading import open_model
from dehusk.models.tabnet.storage import to_bytes
from dehusk.models.trainers import fit
from dehusk.models.training import TrainingInput
from tests.models.supplied.helpers import build_detector, make_rows, score_dataset


def train_and_save(frame, path):
    """Train on `frame`, save the model to `path`, and return its scores from before saving."""
    dataset = load(frame)
    table, labels = dataset.table, dataset.labels
    matrix = table.build_matrix(table.build_layout(dataset.inputs))
    trained = fit("tabnet", TrainingInput(matrix, labels, matrix, labels, 0, {"max_epochs": 1, "min_batches": 4}))
    path.write_bytes(to_bytes(trained.fit.native, trained.layout, table, threshold=0.7))
    return trained.build_detector(table).score(table, np.arange(len(dataset)))


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    frame, labels = make_rows(200)
    rng = np.random.default_rng(0)
    frame["linker"] = rng.choice(["gcc", "msvc", "délphi\n7", None], len(frame))
    frame["incomplete"] = rng.choice([np.nan, np.inf, 0.1, 1 / 3], len(frame))
    frame["constant"], frame["label"] = 1, labels
    path = tmp_path_factory.mktemp("saved") / "model.tabnet"
    return frame, path, train_and_save(frame, path)


def test_saved_model_reproduces_scores(saved_model):
    frame, path, expected = saved_model
    np.testing.assert_array_equal(score_dataset(path, frame), expected)
    assert build_detector(open_model(path), load(frame)).threshold == 0.7


def test_saved_model_matches_columns_and_levels_by_name(saved_model):
    frame, path, expected = saved_model
    other = frame[frame.columns[::-1]].drop(columns="constant").fillna({"linker": "a new one"})
    np.testing.assert_array_equal(score_dataset(path, other), expected)


def test_saved_model_matches_numbered_columns_by_name(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"f0": rng.random(60), "f1": rng.random(60), "f2": 1, "label": np.arange(60) % 2})
    expected = train_and_save(frame, tmp_path / "model")
    np.testing.assert_array_equal(score_dataset(tmp_path / "model", frame), expected)


def test_saved_model_rejects_incompatible_table(saved_model):
    frame, path, _ = saved_model
    with pytest.raises(InputError, match="'flag' as 0 or 1"):
        score_dataset(path, frame.assign(flag=frame["count"]))
    with pytest.raises(InputError, match="lacks 1 of them: 'stamp'"):
        score_dataset(path, frame.drop(columns="stamp"))


CORRUPTIONS = {
    "truncated": lambda content: content[:-4],
    "modified": lambda content: content[:-4] + b"1234",
    "header is malformed": lambda content: content[:200],
    "another version": lambda content: content.replace(b" 1\n", b" 2\n", 1),
    "do not match": lambda content: content.replace(b'"n_steps":3', b'"n_steps":2', 1),
    "do not match the network": lambda content: content.replace(b'"n_d":16', b'"n_d":512', 1),
}


@pytest.mark.parametrize("reason", CORRUPTIONS)
def test_open_model_rejects_malformed_file(saved_model, reason, tmp_path):
    (tmp_path / "malformed").write_bytes(CORRUPTIONS[reason](saved_model[1].read_bytes()))
    with pytest.raises(InputError, match=reason):
        open_model(tmp_path / "malformed")
