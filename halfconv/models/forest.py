"""Regression trees as plain data, so that using one needs neither scikit-learn nor a pickle."""

from collections.abc import Sequence
from dataclasses import dataclass

LEAF = -1


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so that a split's left child is the node after it."""

    feature: tuple[int, ...]  # LEAF for a leaf.
    value: tuple[float, ...]  # A leaf's answer, or the most that goes left at a split.
    right: tuple[int, ...]

    def answer(self, features: Sequence[float]) -> float:
        node = 0
        while (feature := self.feature[node]) != LEAF:
            node = node + 1 if features[feature] <= self.value[node] else self.right[node]
        return self.value[node]

    def is_sound(self, features: int) -> bool:
        """Whether every walk from the root ends at a leaf."""
        nodes = len(self.feature)
        return 0 < nodes == len(self.value) == len(self.right) and all(
            feature == LEAF or (0 <= feature < features and node < right < nodes)
            for node, (feature, right) in enumerate(zip(self.feature, self.right, strict=True))
        )


def mean_answer(trees: Sequence[Tree], features: Sequence[float]) -> float:
    return sum(tree.answer(features) for tree in trees) / len(trees)
