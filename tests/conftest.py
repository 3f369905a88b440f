from pathlib import Path

import pandas  # noqa: F401 (a command that runs in this process would otherwise block it for later tests)
import pytest
import sklearn  # noqa: F401 (likewise)


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party reference data, which is beside the checkout and never in it."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("the reference data is not at ../shared")
    return directory


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DEHUSK_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def no_figures():
    """Skip rendering the figure files, which takes longer than a small study."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dehusk.report.figures.render_figures", lambda *_: {})
        yield
