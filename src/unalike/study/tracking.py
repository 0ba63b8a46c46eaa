"""Send a run's records to TensorBoard or MLflow as well."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError, require
from unalike.core.registry import Named, Registry

Log = Callable[[Mapping[str, Any]], None]


@dataclass(frozen=True, kw_only=True)
class Tracker(Named):
    """`open` is given the run's settings and folder, and yields what takes each round's record."""

    open: Callable[[Mapping[str, Any], Path | None], AbstractContextManager[Log]]


TRACKERS: Registry[Tracker] = Registry("tracker")


def numbers_in(record: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """A record's numbers, by paths such as global/accuracy."""
    found: dict[str, float] = {}
    for key, value in record.items():
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            found[prefix + key] = value
    return found


@TRACKERS.register()
def tensorboard(dir: str | None = None) -> Tracker:
    """Write TensorBoard's events to `dir`; by default tensorboard/ in the run folder."""
    require("tensorboard", extra="tracking")

    @contextmanager
    def opened(settings: Mapping[str, Any], folder: Path | None) -> Iterator[Log]:
        from torch.utils.tensorboard import SummaryWriter

        if dir is None and folder is None:
            raise InputError("tensorboard needs a place to write to: give out=, or its dir.")
        # A resumed run sends all its rounds again, and these replace the old.
        with SummaryWriter(dir or f"{folder}/tensorboard", purge_step=1) as writer:

            def log(record: Mapping[str, Any]) -> None:
                for name, value in numbers_in(record).items():
                    writer.add_scalar(name, value, record["round"])

            yield log

    return Tracker(open=opened)


@TRACKERS.register()
def mlflow(uri: str | None = None, experiment: str = "unalike") -> Tracker:
    """Log settings and records as a run of an MLflow `experiment`, at `uri` or its own default."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    library = require("mlflow", extra="tracking")

    @contextmanager
    def opened(settings: Mapping[str, Any], folder: Path | None) -> Iterator[Log]:
        if uri is not None:
            library.set_tracking_uri(uri)
        library.set_experiment(experiment)
        with library.start_run(run_name=settings["method"]):
            library.log_params(dict(settings))
            yield lambda record: library.log_metrics(
                {re.sub(r"[^\w./ -]", "_", name): v for name, v in numbers_in(record).items()},
                record["round"],
            )

    return Tracker(open=opened)
