from dataclasses import replace

import numpy as np
from sklearn.tree import DecisionTreeClassifier

import dehusk
from dehusk.models.supplied.binding import BoundModel
from dehusk.models.supplied.loading import open_model

ROWS = np.random.default_rng(0).random((200, 4))


def open_stump():
    return open_model(DecisionTreeClassifier(max_depth=1).fit(ROWS, ROWS[:, 2] > 0.5))


def test_used_columns_are_those_of_splits():
    assert BoundModel(open_stump(), dehusk.load(ROWS)).build_detector().used_columns.tolist() == [2]


def test_all_columns_are_used_if_score_depends_on_more_than_exported_trees():
    stump = open_stump()
    model = replace(stump, predict=lambda rows: stump.predict(rows) * (0.6 + 0.4 * np.asarray(rows)[:, :1]))
    assert BoundModel(model, dehusk.load(ROWS)).build_detector().used_columns.tolist() == [0, 1, 2, 3]
