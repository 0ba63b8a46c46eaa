"""Scores of predictions. They run at every evaluation, so they avoid scikit-learn's import."""

import math

import numpy as np

CALIBRATION_BINS = 15


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive row outscores a negative one; NaN without both."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not (len(negatives) and len(positives)) or np.isnan(scores).any():
        return math.nan
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def macro_auc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean AUC over the columns in which it is defined."""
    each = [auc(column, positive) for column, positive in zip(scores.T, truth.T, strict=True)]
    defined = [value for value in each if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


def f1(hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> float:
    """The mean F1 over the classes that occur or are predicted, from counts for each class."""
    seen = predicted + actual > 0
    return float((2 * hits[seen] / (predicted + actual)[seen]).mean()) if seen.any() else math.nan


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The gap between confidence and accuracy, averaged over equal bins of confidence."""
    bins = np.ceil(np.nan_to_num(confidence) * CALIBRATION_BINS).astype(int)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))
