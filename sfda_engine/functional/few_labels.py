"""What a few true labels say of the other images, and which images are most worth one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sfda_engine.functional.graph import (
    Graph,
    graph_embedding,
    merged_duplicates,
    propagated,
    rebalanced,
    softened,
)
from sfda_engine.functional.information import even_shares
from sfda_engine.functional.neighbours import group_means

_NEARBY = 0.8, 10
"""α and the steps of a true label's diffusion: it speaks for images a few edges away."""
_WIDELY, _ROUNDS = (0.92, 10), 3
"""The same for every image's label. More rounds let large classes swallow small ones."""
_MODEL_VOTES = 1.5
"""The model counts as this many true labels a class, so that one wrong label is outvoted."""
_MODEL_WEIGHT, _VOTE_WEIGHT = 0.5, 0.8
"""Exponents: the model, and the votes that include it, are not independent evidence."""
_TRUE_LABEL_WEIGHT = 3
"""In a round, against a pseudo-label."""
_FULL_REACH = 0.3
"""The density, in labels a class, below which an image falls back to what holds without any."""
_CANDIDATES = 2048
"""A random sample of this many holds an image near any that would be better to ask about."""
_SAME_SCENE = 0.7
"""A cosine that different objects hardly ever reach."""
_PAST_A_BURST, _STANDS_OUT = 12, 0.2
"""Noise keeps some frames below that. They are still this much nearer than that neighbour."""


def known_labels(labels: Tensor, nodes: Tensor, count: int, classes: int) -> Tensor:
    """(count, classes) the shares of each node among (m,) labels at (m,) nodes; 0 with none."""
    counts = torch.zeros(count, classes, device=labels.device)
    return F.normalize(counts.index_add_(0, nodes, F.one_hot(labels, classes).float()), 1, 1)


def with_known_labels(
    units: Tensor,
    logits: Tensor,
    known: Tensor,
    without: Tensor,
    prior: Tensor | None = None,
    neighbours: int = 10,
    strength: float = 0.15,
) -> Tensor:
    """(n, classes) probabilities over the graph of (n, width) unit vectors, as in `propagated`.

    Args:
        known: (n, classes) from `known_labels`. They vote among their neighbours, and stay fixed.
        without: (n, classes) what to keep far from any of them, as where a class has none.
    """
    labelled = known.any(dim=1, keepdim=True)
    if len(units) == 1:
        return torch.where(labelled, known, without)
    prior = even_shares(known.shape[1], units.device) if prior is None else prior
    start = softened(logits)
    graph = Graph.for_classes(units, start, neighbours)
    density = _density(graph, known, known.shape[1])
    votes = F.normalize(density + _MODEL_VOTES * start, p=1, dim=1).clamp_min(1e-30)
    evidence = _MODEL_WEIGHT * start.clamp_min(1e-30).log() + _VOTE_WEIGHT * votes.log()
    labels = rebalanced(evidence.softmax(dim=1), prior, strength)
    for _ in range(_ROUNDS):
        from_graph = graph.votes(
            torch.where(labelled, _TRUE_LABEL_WEIGHT * known, labels), *_WIDELY
        )
        labels = rebalanced((from_graph + evidence).softmax(dim=1), prior, strength)
    reach = (density.sum(dim=1, keepdim=True) / _FULL_REACH).clamp_max(1)
    return torch.where(labelled, known, without.lerp(labels, reach))


def _density(graph: Graph, marks: Tensor, classes: int) -> Tensor:
    """(n, any) marks, diffused, and scaled so that one for each class would give about 1."""
    return graph.diffused(marks, *_NEARBY) * (len(marks) / classes)


def worth_labelling(
    features: Tensor, logits: Tensor, answers: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Up to `count` rows of (n, width) features, and their (rows, classes) probabilities.

    Each in turn brings the most doubtful images within reach of a label. No two are of one scene.

    Args:
        logits: (n, classes).
        answers: (m,) labels of the first m rows, negative where one was skipped.
    """
    units, classes = graph_embedding(features), logits.shape[1]
    nodes, groups = merged_duplicates(units)
    logits, asked = group_means(logits.log_softmax(dim=1), groups), groups[: len(answers)]
    known = known_labels(answers[answers >= 0], asked[answers >= 0], len(nodes), classes)
    # Labels will tell a class that is common from one that a shift favours.
    centred = logits - logits.mean(dim=0)
    labels = propagated(nodes, centred.softmax(dim=1), rounds=2)
    labels = with_known_labels(nodes, centred, known, labels)

    chosen = _covering(nodes, labels, asked, count)
    return (groups == chosen[:, None]).byte().argmax(dim=1), labels[chosen]


def _covering(nodes: Tensor, labels: Tensor, asked: Tensor, count: int) -> Tensor:
    """Greedy, and lazily so: a candidate's gain only falls, so few need computing again."""
    taken = nodes.new_zeros(len(nodes), 1).index_fill_(0, asked, 1)
    free = (~_of_one_scene(nodes, asked)).nonzero()[:, 0]
    free = free[: max(_CANDIDATES, 2 * count)]
    if len(nodes) == 1 or not len(free):
        return free
    graph, classes = Graph.for_classes(nodes, labels, 10), labels.shape[1]
    marks = nodes.new_zeros(len(nodes), len(free)).index_put_(
        (free, torch.arange(len(free))), torch.ones(())
    )
    influence, density = (
        _density(graph, marks, classes).T.contiguous(),
        _density(graph, taken, classes)[:, 0],
    )
    first, second = labels.topk(2, dim=1).values.unbind(dim=1)
    doubt = 1 - (first - second)

    def gain(added: Tensor) -> Tensor:
        return (1 / (1 + density) - 1 / (1 + density + added)) @ doubt

    chosen: list[int] = []
    bounds = gain(influence)
    while len(chosen) < count and bounds[best := int(bounds.argmax())] >= 0:
        bounds[best] = gain(influence[best])
        if bounds[best] == bounds.max():
            chosen.append(best)
            density = density + influence[best]
            bounds[_of_one_scene(nodes, free[best, None])[free]] = -1
    return free[chosen]


def _of_one_scene(nodes: Tensor, rows: Tensor) -> Tensor:
    """(n,) which of (n, width) unit vectors are among (m,) rows, or frames of a burst with one."""
    cosines = nodes[rows] @ nodes.T
    others = cosines.topk(min(_PAST_A_BURST, len(nodes)), dim=1).values[:, -1:]
    near = cosines >= (others + _STANDS_OUT).clamp(_SAME_SCENE / 2, _SAME_SCENE)
    return near.any(dim=0).index_fill_(0, rows, True)
