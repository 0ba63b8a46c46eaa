"""How far the method that `advise` chooses falls short of the best that it tried, on test rows.

    python benchmarks/advice.py

Each scenario plants skews in 2,000 of MNIST's training rows. Scores are on 3,000 of its test rows,
which no choice ever sees.
"""

import logging

import numpy as np

import unalike as ua

SCENARIOS = (
    "iid",
    "dirichlet:alpha=1",
    "dirichlet:alpha=0.1",
    "pathological:classes=2",
    "dominant:ratio=0.7",
    "quantity:level=0.6",
    "label:level=0.4+quantity:level=0.4",
    "feature:level=0.3",
    "feature-noise:sigma=0.6",
    "rotate:groups=2",
    "rotate:groups=4+dirichlet:alpha=0.5",
    "concept:groups=2",
    "concept:groups=5",
    "dirichlet:alpha=0.5+label-noise:rate=0.5",
)


def main():
    logging.disable()
    mnist = ua.load("mnist")
    train, test = ((s.x[:n] / 255, s.y[:n]) for s, n in ((mnist.train, 2000), (mnist.test, 3000)))
    data, shortfalls = ua.Dataset(*train, test=test), []
    print("| Scenario | Chosen | Best | Points behind | FedAvg's |\n|---|---|---|---|---|")
    for skew in SCENARIOS:
        settings = {
            "model": "mlp:hidden=32",
            "rounds": 20,
            "batch_size": 16,
            "lr": 0.1,
            "splits": 3,
        }
        advice = ua.advise(data, skew=skew, clients=10, eval_every=4, **settings)
        scores = {row["method"]: 100 * row["test"] for row in advice.to_dict()["methods"][1:]}
        best = max(scores, key=scores.get)
        shortfalls.append([scores[best] - scores[name] for name in (advice.recommended, "fedavg")])
        print(
            f"| `{skew}` | {advice.recommended} | {best} |",
            *(f"{s:.2f} |" for s in shortfalls[-1]),
            flush=True,
        )
    print("| mean | | |", *(f"{s:.2f} |" for s in np.mean(shortfalls, axis=0)))


if __name__ == "__main__":
    main()
