"""Compare the published method with the `trustee` package."""

import numpy as np
import pytest

import dehusk
from dehusk.surrogate.tree import Tree

trustee = pytest.importorskip("trustee")

X = np.random.default_rng(0).normal(size=(4000, 12))


class Expert:
    def predict(self, rows):
        values = np.asarray(rows)
        return (3 * values[:, 0] + 2 * values[:, 1] * (values[:, 2] > -0.5) + values[:, 3] / 2 > 0).astype(int)


@pytest.fixture(scope="module")
def peer():
    state = np.random.get_state()  # noqa: NPY002 (trustee draws from the global state)
    np.random.seed(0)  # noqa: NPY002
    peer = trustee.ClassificationTrustee(Expert())
    peer.fit(X[:3000], Expert().predict(X[:3000]), num_iter=8, num_stability_iter=4, samples_size=0.4)
    np.random.set_state(state)  # noqa: NPY002
    return peer


def convert_tree(estimator):
    """Return a scikit-learn tree as a Tree, and the scikit-learn index of each of its nodes."""
    source, order, children = estimator.tree_, [0], []
    for node in order:
        is_split = source.children_left[node] >= 0
        children.append(len(order) if is_split else -1)
        order += [source.children_left[node], source.children_right[node]] * int(is_split)
    counts = np.rint(source.value[order, 0] * source.n_node_samples[order, None]).astype(int)
    tree = Tree(source.feature[order], source.threshold[order], np.zeros(len(order), bool), np.array(children), counts)
    return tree, np.array(order)


def test_split_ranking_matches_trustee(peer):
    tree, peer_indices = convert_tree(peer.explain()[0])
    assert peer_indices[tree.rank_splits()[:10]].tolist() == [node["idx"] for node in peer.get_top_nodes(10)]


@pytest.mark.parametrize("top_k", [1, 3, 6])
def test_pruning_matches_trustee(peer, top_k):
    actual = convert_tree(peer.explain()[0])[0].prune_to_top_branches(top_k)
    expected = convert_tree(peer.prune(top_k))[0]
    assert actual.counts.tolist() == expected.counts.tolist()
    assert actual.columns[actual.splits].tolist() == expected.columns[expected.splits].tolist()


def test_published_method_matches_trustee_fidelity_and_features(peer):
    tree = dehusk.explain(
        X[:3000], Expert().predict(X[:3000]), method="published", inner=8, outer=4, sample_fraction=0.4
    )
    expected, pruned = Expert().predict(X[3000:]), peer.explain()[1]
    peer_fidelity = np.mean(pruned.predict(X[3000:]) == expected)
    assert np.mean(tree.predict(X[3000:]) == expected) == pytest.approx(peer_fidelity, abs=0.03)
    assert np.argsort(-tree.importances)[:2].tolist() == [feature for feature, _ in peer.get_top_features(2)]
    assert len(tree.report.top_splits) == 10
    assert {split.feature for split in tree.report.top_splits[:3]} <= set(tree.feature_names[:4])
