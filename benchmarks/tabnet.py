"""dehusk's TabNet against pytorch-tabnet 4.1.0, whose identity matrix is patched out. Each table is optional.

    python benchmarks/tabnet.py --clamp ClaMP_Integrated-5184.csv --narrow narrow.parquet --full full.dehusk

`narrow` and `full` are wild_shaped.py's tables, at --width 0.05 and at full width. Each line gives time and accuracy
from one and the same run. Our epoch is a whole fit, screening included, divided by its epochs. Both score the
validation rows in every epoch. Imports and compilation are excluded from the time. Ours trains on one core, and the
peer on all.
"""

import argparse
import contextlib
import io
import time
import warnings
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from measure import measure

from dehusk.data.cohorts import Mix, Population
from dehusk.data.loading import load
from dehusk.evaluation.runs import build_training_input
from dehusk.models.tabnet import training
from dehusk.models.tabnet.rows import MAX_DENSE_FLAGS
from dehusk.models.tabnet.settings import PAPER_SETTINGS, TabNetSettings
from dehusk.models.trainers import fit

MIX, ROWS = Mix.from_ratios("3:2:0:5"), 8792


class TrainingResult(NamedTuple):
    accuracy: float
    seconds: float
    epoch: float


class Identity:
    """Replaces the peer's columns-by-columns identity matrix, which would need 13 GB at full width."""

    def __init__(self, width):
        self.shape, self.device = (width, width), "cpu"

    def to(self, _device):
        return self

    @classmethod
    def __torch_function__(cls, function, _types, arguments, _options=None):
        assert function is torch.matmul
        return arguments[0]


def iterate_splits(table, options, mix=None, rows=None):
    """Yield a TrainingInput and (test matrix, test labels) for each split. Its seed also draws the initial weights."""
    dataset = load(table)
    population = Population(dataset, np.arange(len(dataset)), options.seed, reserve_common_test=False)
    for cohort in population.build_cohorts(mix, rows, options.split_count):
        training_input = build_training_input(dataset, cohort, dataset.inputs, {}, "cpu")
        yield (
            training_input,
            (dataset.table.build_matrix(training_input.train.layout, cohort.test), dataset.labels[cohort.test]),
        )


def run_dehusk(name, training_input, test, settings, every_column=False):
    """With `every_column`, not even constant and identical columns are dropped, as in the peer."""
    training_input, (matrix, labels) = replace(training_input, settings=settings), test
    with measure() as cost:
        trained = None if every_column else fit("tabnet", training_input)
        fitted = trained.fit if trained else training.train_tabnet(training_input)
    matrix = matrix.select_columns(trained.columns) if trained else matrix
    accuracy = np.mean((fitted.score(matrix) > 0.5) == labels)
    epochs, best = fitted.settings["epochs_run"], fitted.settings["best_epoch"]
    if name:
        print_result(name, matrix.n_columns, epochs, best, cost.seconds / epochs, cost, accuracy)
    return TrainingResult(accuracy, cost.seconds, cost.seconds / epochs)


def standardize_matrix(matrix, training_input):
    """Return a standardised array. On raw numbers, the peer may stop before its running statistics converge."""
    train_numbers = training_input.train.clip_numbers(np.float64)
    numbers = (matrix.numbers - np.nanmean(train_numbers, 1, keepdims=True)) / (
        np.nanstd(train_numbers, 1, keepdims=True) + 1e-9
    )
    return replace(matrix, numbers=np.nan_to_num(numbers)).to_dense()


def run_peer(training_input, test, options, max_epochs):
    """Return the peer's result at its best validation accuracy, and the seconds until that epoch."""
    from pytorch_tabnet import abstract_model
    from pytorch_tabnet.callbacks import Callback
    from pytorch_tabnet.tab_model import TabNetClassifier

    timestamps = []

    class EpochTimer(Callback):
        has_timed_out = False

        def on_train_begin(self, logs=None):
            timestamps.append(time.perf_counter())

        def on_epoch_end(self, epoch, logs=None):
            timestamps.append(time.perf_counter())
            if epoch + 1 < max_epochs and timestamps[-1] - timestamps[0] > options.peer_seconds:
                self.trainer._stop_training = self.has_timed_out = True

    timer = EpochTimer()
    peer = TabNetClassifier(
        **{name: PAPER_SETTINGS[name] for name in ("n_d", "n_a", "n_steps")},
        optimizer_params={"lr": options.peer_rate, "weight_decay": PAPER_SETTINGS["weight_decay"]},
        seed=options.seed,
        verbose=0,
        device_name="cpu",
    )
    with (
        mock.patch.object(abstract_model, "create_group_matrix", lambda _groups, width: Identity(width)),
        mock.patch.object(abstract_model, "create_explain_matrix"),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        measure() as cost,
    ):
        train, validation = (
            standardize_matrix(training_input.train, training_input),
            standardize_matrix(training_input.validation, training_input),
        )
        peer.fit(
            train,
            training_input.train_labels,
            eval_set=[(validation, training_input.validation_labels)],
            eval_metric=["accuracy"],
            max_epochs=max_epochs,
            batch_size=min(options.peer_batch, len(train)),
            callbacks=[timer],
            compute_importance=False,
        )
    accuracy = np.mean(peer.predict(standardize_matrix(test[0], training_input)) == test[1])
    epochs, best = len(timestamps) - 1, peer.best_epoch + 1
    epoch = (timestamps[-1] - timestamps[0]) / epochs
    print_result("pytorch-tabnet, no identity", train.shape[1], epochs, best, epoch, cost, accuracy)
    if timer.has_timed_out:
        print("The peer was stopped by --peer-seconds, and might have gone on to do better.")
    return TrainingResult(accuracy, cost.seconds, epoch), timestamps[best] - timestamps[0]


def print_result(name, columns, epochs, best, epoch, cost, accuracy):
    print(
        f"{name:28} {columns:6,} columns, {epochs:3} epochs (best {best:3}), {epoch:7.3f} s an epoch, "
        f"in all {cost}, test accuracy {accuracy:.1%}",
        flush=True,
    )


def compare_time_to_accuracy(training_input, test, target, peer_seconds):
    """Train from scratch with increasing max_epochs until the test accuracy reaches `target`."""
    for epochs in (1, 2, 3, 5, 8, TabNetSettings().max_epochs, 2 * TabNetSettings().max_epochs):
        accuracy, seconds, _ = run_dehusk(None, training_input, test, {"max_epochs": epochs})
        if accuracy >= target:
            print(
                f"The peer's best, {target:.1%}, took it {peer_seconds:.1f} s. With max_epochs = {epochs} ours has "
                f"{accuracy:.1%} in {seconds:.2f} s: {peer_seconds / seconds:.1f}x."
            )
            return
    print(f"Ours does not reach the peer's best, {target:.1%}.")


def run_defaults(table, options, *composition):
    """Train with the defaults on every split. Return the first split and its result."""
    first, *others = iterate_splits(table, options, *composition)
    print(f"\n{table}: {first[0].train.n_rows:,} training rows, {first[0].train.n_columns:,} columns")
    run_dehusk(
        None, *first, {"max_epochs": 1, "min_batches": 1, "screen": MAX_DENSE_FLAGS + 128}
    )  # compiles every kernel
    outcome = run_dehusk("ours, default", *first, {})
    for number, split in enumerate(others, 2):
        run_dehusk(f"ours, default, split {number}", *split, {})
    return first, outcome


def compare_trainings(table, options, *composition):
    split, ours = run_defaults(table, options, *composition)
    peer, seconds_to_best = run_peer(*split, options, PAPER_SETTINGS["max_epochs"])
    print(
        f"On the first split ours is {100 * (ours.accuracy - peer.accuracy):+.1f} points from the peer, and a whole "
        f"training is {peer.seconds / ours.seconds:.1f}x as fast."
    )
    compare_time_to_accuracy(*split, peer.accuracy, seconds_to_best)


def compare_epochs(table, options):
    split, default = run_defaults(table, options, MIX, ROWS)
    unscreened = run_dehusk("ours, every column", *split, {}, every_column=True)
    peer, _ = run_peer(*split, options, 1)
    print(
        f"An epoch is {peer.epoch / default.epoch:.1f}x as fast by default, "
        f"and {peer.epoch / unscreened.epoch:.1f}x on every column."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clamp", help="whole trainings, on the rows as they come")
    parser.add_argument("--narrow", help="whole trainings, on mix 3:2:0:5")
    parser.add_argument("--full", help="our whole trainings and one epoch of the peer, on mix 3:2:0:5")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--splits", dest="split_count", type=int, default=3, help="for our default; all else takes the first"
    )
    parser.add_argument("--peer-seconds", type=float, default=130, help="it starts no epoch after this time")
    parser.add_argument("--peer-rate", type=float, default=0.02, help="the peer's default; the paper has 0.001")
    parser.add_argument("--peer-batch", type=int, default=256, help="as ours; the peer's default is 1024")
    options = parser.parse_args()
    if not (options.clamp or options.narrow or options.full):
        parser.error("give at least one table")
    if options.clamp:
        compare_trainings(options.clamp, options)
    if options.narrow:
        compare_trainings(options.narrow, options, MIX, ROWS)
    if options.full:
        compare_epochs(options.full, options)


if __name__ == "__main__":
    main()
