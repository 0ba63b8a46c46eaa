"""A whole run as a piece of work, and its way to a worker of Ray and back."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from unalike.core.message import pack, unpack
from unalike.study import files, run_folder

if TYPE_CHECKING:
    from unalike.backends.ray.cluster import Cluster

Tell = Callable[[Any], None]


class Job(NamedTuple):
    """`work` is given the two others and a function to report with, and returns plain values.

    Attributes:
        path: The one file or folder that it reads and writes, if any.
    """

    work: Callable[[Mapping[str, Any], Any, Tell], Any]
    values: Mapping[str, Any]
    path: Path | None = None


def on_ray(cluster: "Cluster", jobs: Sequence[Job], hear: Callable[[int, Any], None]) -> list[Any]:
    """Files travel with each job, so that nodes need share no disk. Data is placed once."""
    from unalike.backends.ray.cluster import RETRIES

    ray, results = cluster.ray, dict[int, Any]()
    data = {id(job.values["data"]): job.values["data"] for job in jobs}
    placed = {key: cluster.place(each) for key, each in data.items()}
    task = ray.remote(**cluster.resources, max_retries=RETRIES, max_calls=0)(_carry_out)
    waiting, running = list(enumerate(jobs))[::-1], dict[Any, int]()
    try:
        while waiting or running:
            while waiting and len(running) < cluster.workers:
                position, job = waiting.pop()
                bare = job._replace(values={**job.values, "data": None})
                running[task.remote(bare, placed[id(job.values["data"])], _read(job.path))] = (
                    position
                )
            position = running.pop(done := cluster.first(list(running)))
            results[position], news, written = unpack(cluster.get(done))
            _write(jobs[position].path, written)
            for each in news[-1:]:
                hear(position, each)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        raise OSError(f"Ray's workers keep dying, perhaps for lack of memory: {error}") from error
    finally:
        for promise in running:
            ray.cancel(promise, force=True)
    return [results[position] for position in range(len(jobs))]


def _carry_out(job: Job, data: Any, stored: Mapping[str, bytes]) -> bytes:
    news: list[Any] = []
    with tempfile.TemporaryDirectory() as folder:
        path = job.path and Path(folder, *job.path.parts[-2:])
        _write(path, stored)
        result = job.work({**job.values, "data": data}, path, news.append)
        return pack([result, news, {} if (now := _read(path)) == stored else now])


def _read(path: Path | None) -> dict[str, bytes]:
    found = [] if path is None else [each for each in (path, *path.rglob("*")) if each.is_file()]
    return {each.relative_to(path or "").as_posix(): each.read_bytes() for each in found}


def _write(path: Path | None, contents: Mapping[str, bytes]) -> None:
    """In an order that leaves a run's folder fit to go on from, wherever it is cut short."""
    last = (run_folder.CHECKPOINT, run_folder.SUMMARY)
    if path is not None and run_folder.EXPERIMENT in contents and path.is_dir():
        (path / run_folder.SUMMARY).unlink(missing_ok=True)
    for name in sorted(
        contents, key=lambda name: (name in last, name != run_folder.EXPERIMENT, name)
    ):
        assert path is not None
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        files.write(path / name, contents[name])
