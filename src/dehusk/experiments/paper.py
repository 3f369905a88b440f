"""The paper's published metrics, paired with those that a study measured."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dehusk.evaluation.importance import FindingIndex, compute_share_by_count
from dehusk.experiments.cells import find_unexplained_reason, format_range, group_cells, select_cell_runs
from dehusk.schema.runs import Run
from dehusk.schema.study import PaperMetric, StudyCell

PAPER_ROW_COUNT = 8792  # of each composition
PAPER_ACCURACIES = {"tabnet": "above 90%", "xgboost": "above 95%"}


class PaperExperiment(NamedTuple):
    """One composition of the paper. `tabnet` and `xgboost` describe the top features of that model's five runs."""

    name: str
    counts: tuple[int, ...]  # UB, PB, UM and PM rows, from Table I
    tabnet: str
    xgboost: str


_QQSV = "string_b'QQSV' in 4 of 5 runs; importance 0.43 to 0.53"
_CERTIFICATE = "certificate n-grams"
EXPERIMENTS = {
    "5:0:0:5": PaperExperiment("Biased dataset", (4396, 0, 0, 4396), f"{_QQSV} (Table II)", f"{_QQSV} (Table VI)"),
    "4:1:0:5": PaperExperiment(
        "Mild benign packing introduction",
        (3517, 879, 0, 4396),
        f"{_CERTIFICATE} (Figure 2)",
        "n-grams in 4 of 5 runs, string_b'QQSV' in 1; importance 0.48 to 0.52 (Table VI)",
    ),
    "3:2:0:5": PaperExperiment(
        "Balanced benign samples",
        (2637, 1758, 0, 4396),
        f"{_CERTIFICATE}; importance 0.46 to 0.56 (Table III)",
        f"{_CERTIFICATE}; importance 0.50 to 0.59 (Table VI)",
    ),
    "2:3:0:5": PaperExperiment(
        "Benign packing dominant regime",
        (1758, 2637, 0, 4396),
        f"{_CERTIFICATE} (Figure 3)",
        f"{_CERTIFICATE}; importance 0.50 to 0.55 (Table VII)",
    ),
    "1:4:0:5": PaperExperiment(
        "High benign packing condition",
        (879, 3517, 0, 4396),
        f"{_CERTIFICATE}; importance 0.56 to 0.62 (Table IV)",
        f"{_CERTIFICATE}; importance 0.49 to 0.57 (Table VII)",
    ),
    "0:5:0:5": PaperExperiment(
        "Fully packed setting",
        (0, 4396, 0, 4396),
        f"{_CERTIFICATE} (Figure 4)",
        f"{_CERTIFICATE}; importance 0.47 to 0.64 (Table VII)",
    ),
}


def compare_with_paper(
    cells: Sequence[StudyCell], runs: Sequence[Run], findings: FindingIndex
) -> tuple[PaperMetric, ...]:
    """Return each published metric that applies to the models and compositions of `cells`, with the measured value."""
    has_several_datasets = len({cell.dataset for cell in cells}) > 1
    metrics: dict[str, PaperMetric] = {}  # keyed by name, because a composition's row counts repeat for every model
    for (dataset, model), model_cells in group_cells(cells).items():
        for name, published, measured in _compare_model_metrics(model, model_cells, runs, findings):
            name = f"{name}, on {dataset}" if has_several_datasets else name
            metrics[name] = PaperMetric(what=name, paper=published, ours=measured)
    return tuple(metrics.values())


def _compare_model_metrics(
    model: str, cells: Sequence[StudyCell], runs: Sequence[Run], findings: FindingIndex
) -> Iterator[tuple[str, str, str]]:
    """Yield (metric name, published value, measured value) for one model on one dataset."""
    if model not in PAPER_ACCURACIES:
        return
    for cell in cells:
        if experiment := EXPERIMENTS.get(cell.composition):
            published, measured = (
                " : ".join(f"{count:,}" for count in counts) for counts in (experiment.counts, cell.achieved.values())
            )
            yield f"{experiment.name}: rows UB : PB : UM : PM", published, measured
            reason = find_unexplained_reason(cell.summary)
            measured = reason or _describe_top_features(select_cell_runs(cell, runs), findings)
            yield f"{experiment.name}: top feature of {model}", getattr(experiment, model), measured
    model_runs = [run for cell in cells for run in select_cell_runs(cell, runs)]
    accuracy_range = format_range([run.accuracy for run in model_runs if run.accuracy is not None], ".1%")
    inaccurate_count = sum(run.under_gate for run in model_runs)
    measured = f"{accuracy_range}; {inaccurate_count} of {len(model_runs)} runs below the minimum accuracy"
    yield f"Accuracy of {model}", PAPER_ACCURACIES[model], measured
    explained_runs = [
        run for cell in cells if not find_unexplained_reason(cell.summary) for run in select_cell_runs(cell, runs)
    ]
    if (share_by_count := compute_share_by_count(explained_runs, findings)) is not None:
        yield f"Artifacts among the features of {model}, by count", "85% to 90%", f"{share_by_count:.0%}"
    top_importances = [run.features[0].importance for run in explained_runs if run.features]
    if model == "xgboost" and top_importances:
        measured = format_range(top_importances, ".2f")
        yield "Importance of xgboost's top feature", "0.77 to 1.00 on EMBER (Table VIII)", measured


def _describe_top_features(runs: Sequence[Run], findings: FindingIndex) -> str:
    runs_with_trees = [run for run in runs if run.features]
    if not runs_with_trees:
        return "no tree"
    top_findings = [findings[run.dataset, run.features[0].name] for run in runs_with_trees]
    concept, count = Counter(finding.concept for finding in top_findings).most_common(1)[0]
    example = Counter(finding.feature for finding in top_findings if finding.concept is concept).most_common(1)[0][0]
    importance = format_range([run.features[0].importance for run in runs_with_trees], ".2f")
    return f"{concept} in {count} of {len(runs)} runs, such as {example}; importance {importance}"
