"""Scores of a model's answers, as plain values that can be printed as JSON."""

import math
from typing import Any

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core.targets import columns

REJECTED_SHARES = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1)

MAX_CONFUSION_CLASSES = 4096
"""The matrix grows with the square of the classes. For more than these, it is None."""


def classification(
    classes: tuple[Any, ...], truth: Array, answers: Array, confidence: Array, rejected: Array
) -> dict[str, Any]:
    """`truth` and `answers` are class positions. The confusion matrix has a row per true class."""
    wrong = truth != answers
    surest_first = wrong[np.argsort(-confidence, kind="stable")]
    return {
        "samples": len(truth),
        "test_error": float(wrong.mean()),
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


def regression(truth: Array, answers: Array) -> dict[str, Any]:
    """The test error is the root mean square, in the targets' own units."""
    answers = to_host(answers).reshape(len(answers), -1)
    truth = columns(truth, answers.shape[1])
    misses, variance = answers - truth, float(truth.var(0).mean())
    return {
        "samples": len(truth),
        "test_error": math.sqrt((misses**2).mean()),
        "mean_absolute_error": float(abs(misses).mean()),
        "r_squared": 1 - float((misses**2).mean()) / variance if variance else None,
    }


def _confusion(classes: int, truth: Array, answers: Array) -> list[list[int]] | None:
    if classes > MAX_CONFUSION_CLASSES:
        return None
    counts = np.bincount(truth.astype(np.intp) * classes + answers, minlength=classes**2)
    return [row.tolist() for row in counts.reshape(classes, classes)]
