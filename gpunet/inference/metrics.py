"""Scores of a model's answers, as plain values that can be printed as JSON."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core.targets import columns

REJECTED_SHARES = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1)

MAX_MISTAKES = 1000

MAX_CONFUSION_CLASSES = 4096
"""The matrix grows with the square of the classes. For more than these, it is None."""


def classification(
    classes: tuple[Any, ...],
    truth: Array,
    answers: Array,
    confidence: Array,
    rejected: Array,
    names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """`truth` and `answers` are class positions. The confusion matrix has a row per true class."""
    wrong = truth != answers
    surest_first = wrong[np.argsort(-confidence, kind="stable")]
    counts, right, given = (
        np.bincount(each, minlength=len(classes)).tolist()
        for each in (truth, truth[~wrong], answers)
    )
    scores = {
        "samples": len(truth),
        "test_error": float(wrong.mean()),
        "baseline_error": 1 - max(counts) / len(truth),
        "per_class": [
            {
                "class": name,
                "samples": count,
                "recall": hits / count if count else None,
                "precision": hits / said if said else None,
            }
            for name, count, hits, said in zip(classes, counts, right, given, strict=True)
        ],
        "accuracy": float((~wrong).mean()),
        "classes": list(classes),
        "confusion": _confusion(len(classes), truth, answers),
        "rejected": float(rejected.mean()),
        "accepted_error": None if rejected.all() else float(wrong[~rejected].mean()),
        "rejection": [
            {
                "rejected": share,
                "error": float(surest_first[: math.ceil(len(truth) * (1 - share))].mean()),
            }
            for share in REJECTED_SHARES
        ],
    }
    if names is not None:
        scores["mistakes"] = [
            {
                "sample": names[i],
                "label": classes[truth[i]],
                "answer": classes[answers[i]],
                "confidence": float(confidence[i]),
            }
            for i in _worst(np.where(wrong, confidence, -1))
        ]
    return scores


def regression(truth: Array, answers: Array, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The test error is the root mean square, in the targets' own units."""
    answers = to_host(answers).reshape(len(answers), -1)
    truth = columns(truth, answers.shape[1])
    misses, variance = answers - truth, float(truth.var(0).mean())
    scores: dict[str, Any] = {
        "samples": len(truth),
        "test_error": math.sqrt((misses**2).mean()),
        "baseline_error": math.sqrt(variance),
        "mean_absolute_error": float(abs(misses).mean()),
        "r_squared": 1 - float((misses**2).mean()) / variance if variance else None,
    }
    if names is not None:
        scores["mistakes"] = [
            {
                "sample": names[i],
                "label": truth[i].squeeze().tolist(),
                "answer": answers[i].squeeze().tolist(),
            }
            for i in _worst(abs(misses).max(1))
        ]
    return scores


def _worst(badness: Array) -> list[int]:
    """The worst samples first. One whose badness is negative is no mistake."""
    order = np.argsort(-badness, kind="stable")[:MAX_MISTAKES]
    return [int(index) for index in order if badness[index] >= 0]


def _confusion(classes: int, truth: Array, answers: Array) -> list[list[int]] | None:
    if classes > MAX_CONFUSION_CLASSES:
        return None
    counts = np.bincount(truth.astype(np.intp) * classes + answers, minlength=classes**2)
    return [row.tolist() for row in counts.reshape(classes, classes)]
