import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import unalike as ua
from unalike.data.groups import Groups
from unalike.models.tasks import Classification, Regression


def echo():
    """Its one logit is its input, and stays so at a tiny rate."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def scored(x, y, owners, **settings):
    data = ua.Dataset(np.array(x, "f"), np.array(y))
    groups = Groups.of(np.arange(len(x)), np.array(owners), max(owners) + 1)
    fed = ua.Federation(dataset=data, members=groups, train=groups, test=groups)
    return ua.run(fed, **{"model": echo, "rounds": 1, "lr": 1e-9} | settings).summary


def test_pooled_mean_and_worst_include_clients_that_never_trained():
    y = [1] * 9 + [0] + [1, 0] * 45
    scores = scored([1] * 100, y, [0] * 10 + [1] * 90, cohort=1)["personal"]
    assert [scores[key] for key in ("accuracy", "mean", "worst")] == pytest.approx([0.54, 0.7, 0.5])


def test_auc_is_pooled_over_rows_and_null_with_one_class():
    assert scored([0.1, 0.2, 0.8, 0.9], [0, 1, 0, 1], [0, 0, 1, 1])["global"]["auc"] == 0.75
    assert scored([0.1, 0.2], [1, 1], [0, 1])["global"]["auc"] is None


def test_shared_and_own_models_are_scored_apart():
    # The two clients label one input in opposite ways.
    summary = scored([1] * 4, [0, 0, 1, 1], [0, 0, 1, 1], method="ditto:lam=0", lr=5, rounds=3)
    assert (summary["global"]["accuracy"], summary["personal"]["accuracy"]) == (0.5, 1)


def test_without_test_rows_scores_are_null():
    fed = ua.Federation.from_indices(ua.Dataset(np.eye(2), [0, 1]), [[0], [1]])
    summary = ua.run(fed, model="linear", rounds=1).summary
    assert (summary["status"], summary["global"], summary["personal"]) == ("finished", None, None)


@pytest.mark.parametrize("classes", [2, 4])
def test_classification_scores_match_scikit_learn(classes):
    torch.manual_seed(0)
    logits, y = torch.randn(200, classes).round(decimals=1), torch.randint(classes, (200,))
    task, chances = Classification(classes), logits.double().softmax(1)
    found, guess = task.scores(task.evidence(logits, y)), logits.argmax(1)
    binary = classes == 2
    expected = {
        "accuracy": metrics.accuracy_score(y, guess),
        "loss": metrics.log_loss(y, chances),
        "auc": metrics.roc_auc_score(y, chances[:, 1] if binary else chances, multi_class="ovr"),
        "f1": metrics.f1_score(y, guess, average="binary" if binary else "macro"),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, guess),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_regression_scores_match_scikit_learn():
    torch.manual_seed(0)
    guess, y = torch.randn(50, 2), torch.randn(50, 2)
    found = Regression(2).scores(Regression(2).evidence(guess, y))
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(y, guess) ** 0.5)
    assert found["r2"] == pytest.approx(metrics.r2_score(y, guess), abs=1e-6)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, guess))
