"""Scores of a model's answers, as plain values that can be printed as JSON."""

import math
from typing import Any

import numpy as np

from gpunet.backend.base import Array

REJECTED_SHARES = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1)


def classification(
    classes: tuple[Any, ...], truth: Array, answers: Array, confidence: Array, rejected: Array
) -> dict[str, Any]:
    """`truth` and `answers` are class positions. The confusion matrix has a row per true class."""
    count, wrong = len(classes), truth != answers
    confusion = np.bincount(truth.astype(np.intp) * count + answers, minlength=count**2)
    surest_first = wrong[np.argsort(-confidence, kind="stable")]
    return {
        "samples": len(truth),
        "test_error": float(wrong.mean()),
        "classes": list(classes),
        "confusion": confusion.reshape(count, count).tolist(),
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
    misses = answers - truth.reshape(answers.shape)
    variance = float(truth.var(0).mean())
    return {
        "samples": len(truth),
        "test_error": math.sqrt((misses**2).mean()),
        "mean_absolute_error": float(abs(misses).mean()),
        "r_squared": 1 - float((misses**2).mean()) / variance if variance else None,
    }
