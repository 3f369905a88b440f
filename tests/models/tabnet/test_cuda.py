"""These run only where PyTorch finds a GPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from dehusk.models.tabnet.scoring import Scorer  # noqa: E402
from dehusk.models.trainers import fit  # noqa: E402
from tests.models.tabnet.test_training import make_planted_rows, make_training_input  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("model", ["tabnet", "xgboost"])
@pytest.mark.parametrize("n_flags", [20, 3000])
def test_gpu_training_matches_cpu_accuracy(model, n_flags):
    matrix, labels = make_planted_rows(2000, n_flags, seed=2)
    fits = (fit(model, replace(make_training_input(2000, n_flags), device=device)) for device in ("cuda", "cpu"))
    on_gpu, on_cpu = (
        np.mean((trained.fit.score(matrix.select_columns(trained.columns)) > 0.5) == labels) for trained in fits
    )
    assert on_gpu > max(0.65, on_cpu - 0.03)


@pytest.mark.parametrize("n_flags", [20, 3000])
def test_gpu_scores_match_cpu_scores(n_flags):
    trained = fit("tabnet", replace(make_training_input(1000, n_flags, max_epochs=3, screen=0), device="cuda"))
    on_gpu, matrix = trained.fit.native, make_planted_rows(500, n_flags, seed=2)[0].select_columns(trained.columns)
    on_cpu = Scorer(copy.deepcopy(on_gpu.network).cpu(), on_gpu.scaler, torch.device("cpu"))
    assert on_gpu(matrix) == pytest.approx(on_cpu(matrix), abs=1e-3)
