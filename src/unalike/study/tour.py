"""What `unalike demo` does."""

from pathlib import Path

from unalike.data.federation import Federation
from unalike.study.federations import split
from unalike.study.runs import Progress, Run, run


def federation() -> Federation:
    return split("digits", "dirichlet:alpha=0.3", clients=20)


def train(federation: Federation, out: Path, progress: Progress) -> Run:
    settings = {"model": "mlp", "rounds": 40, "epochs": 2, "batch_size": 10, "lr": 0.1}
    return run(federation, out=out, progress=progress, **settings)
