"""`dehusk demo`: from generated files to a report."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from dehusk.data.extraction.pipeline import extract_table
from dehusk.data.loading import LoadedDataset, load
from dehusk.data.manifest import list_samples
from dehusk.evaluation.audit import evaluate_audit
from dehusk.evaluation.settings import AuditSettings
from dehusk.evaluation.trained_runs import execute_trained_runs
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.overrides import Overrides
from dehusk.pe.synthetic.demo_corpus import PLANTED, write_demo_corpus
from dehusk.rules.book import load_rules
from dehusk.workflows.precompile import precompile_kernels
from dehusk.workflows.result import Result, open_result_writer
from dehusk.workflows.workers import start_file_workers


def demo(out: str | os.PathLike[str] | None = None) -> Result:
    """Audit XGBoost on a synthetic corpus of inert files, whose bias is known."""
    planted = "; ".join(
        f"{trait.benign:.0%} of benign and {trait.malicious:.0%} of malicious files: "
        f"{trait.description} ({trait.concept})"
        for trait in PLANTED.values()
    )
    note = f"This corpus is synthetic: generated, inert files, none of them malware. What was planted: {planted}."
    settings = AuditSettings()
    with open_result_writer(out) as writer, tempfile.TemporaryDirectory() as corpus_directory, start_file_workers():
        precompile_kernels("packware")
        samples = list_samples(write_demo_corpus(Path(corpus_directory)))
        source = extract_table(samples, name="synthetic demo corpus")
        dataset = load(replace(source, synthetic=True, notes=(note, *source.notes)))
        context = execute_trained_runs(dataset, "xgboost", settings)
        classifier = ColumnClassifier(dataset, context.columns, load_rules(), Overrides())
        evaluation = evaluate_audit(LoadedDataset(dataset, samples, extracted=True), context, classifier, settings)
        result = Result(**dict(evaluation.document))
        writer.write(result)
    return result
