"""Run an experiment, or go on with one."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unalike.core.errors import InputError, unknown
from unalike.engine import evaluation
from unalike.engine.state import Diverged
from unalike.study import code, federations, files, simulation
from unalike.study.measuring import measure
from unalike.study.run_folder import CLIENTS, ENCODING, EXPERIMENT, PROFILE, ROUNDS, RunFolder
from unalike.study.settings import FORMAT, RECORD, Experiment, read_toml
from unalike.study.simulation import Simulation

log = logging.getLogger("unalike")

Progress = Callable[[dict[str, Any], int], None]
"""Called after each round, with its record and the number of rounds planned."""

ANYWHERE = Path("runs")
"""As `out`: where the experiment's file says, or else a new folder under `runs/`."""

MAX_EXPORTED_CLIENTS = 1000
_CODE_SETTINGS = ("model", "method", "loss", "score")
_FREE_ON_RESUME = ("rounds", "workers", "device")


class Run:
    """What training left.

    Attributes:
        history: A dict for each round.
        summary: Totals, and the last round's scores.
        folder: The run folder, or None.
    """

    def __init__(self, built: Simulation, folder: RunFolder | None) -> None:
        self.history: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {}
        self.folder = None if folder is None else folder.path
        self._built, self._store = built, folder

    def __repr__(self) -> str:
        return (
            f"Run({self.summary['method']}, {self.summary['status']}, {len(self.history)} rounds)"
        )

    @functools.cached_property
    def model(self) -> nn.Module | None:
        """The shared model as a plain module, or None if clients share no whole model."""
        with self._built.backend.running(), torch.no_grad():
            model = evaluation.shared_model(self._built.server)
        return None if model is None else model.to_module()

    def client_model(self, client: int) -> nn.Module:
        """The model that a client ends with, as a plain module."""
        self._built.federation.indices(client)  # refuses a client that does not exist
        with self._built.backend.running(), torch.no_grad():
            return evaluation.client_model(self._built.server, client).to_module()

    def _play(self, progress: Progress | None) -> None:
        rounds, settings, store = self._built.rounds, self._built.settings, self._store
        status, reason = "finished", None
        planned = rounds.server.setup.rounds
        with self._built.backend.running():
            for number in range(len(self.history) + 1, planned + 1):
                last = number == planned
                try:
                    record = rounds.play(evaluate=last or number % (settings.eval_every or 1) == 0)
                except Diverged as error:
                    status, reason = "diverged", f"Diverged in round {number}: {error}. Lower lr."
                    break
                self.history.append(files.plain(record))
                if store is not None:
                    store.log(record)
                    store.checkpoint(rounds.snapshot, force=last)
                if progress is not None:
                    progress(self.history[-1], planned)
            fresh = status == "finished" and rounds.client_scores
            scores = self.history[-1] if fresh else rounds.evaluate()
        kept = rounds.server.kept
        if status == "finished" and not kept.learned and rounds.server.assembly.guarantee is None:
            status = "diverged" if kept.spoiled else "failed"
            reason = "No round brought a usable update: see `dropped` in the rounds' records."
        self.summary = files.plain(self._summarise(status, reason, scores))
        if reason is not None:
            log.warning(reason)
        if store is not None:
            self._write(store)

    def _summarise(self, status: str, reason: str | None, scores: Mapping[str, Any]) -> Any:
        def total(key: str) -> Any:
            values = [record[key] for record in self.history]
            return None if None in values else (math.fsum if "seconds" in key else sum)(values)

        server = self._built.server
        guard = server.assembly.guarantee
        return {
            "format": FORMAT,
            "status": status,
            **({} if reason is None else {"message": reason}),
            "method": self._built.settings.method,
            "rounds": len(self.history),
            **{
                key: total(key)
                for key in ("seconds", "simulated_seconds", "bytes_up", "bytes_down")
            },
            "score": server.setup.task.main_score,
            "global": scores["global"],
            "personal": scores["personal"],
            "privacy": [] if guard is None else [guard.guarantee(server.view(guard), server.round)],
        }

    def _write(self, store: RunFolder) -> None:
        server = self._built.server
        if self.model is not None:
            store.write_model(self.model)
        personal = self.model is None or server.assembly.filling("personalise")
        if personal and server.setup.clients <= MAX_EXPORTED_CLIENTS:
            for client in range(server.setup.clients):
                store.write_model(self.client_model(client), f"{CLIENTS}/{client}.safetensors")
        store.write_summary(
            self.summary, self._built.rounds.client_scores, server.kept.attended.tolist()
        )
        store.write_report()


def run(
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Run:
    """Train one method. A run that diverges is returned too: see `summary["status"]`.

    Args:
        data: A `Federation`, a `Dataset`, a name or path, or an experiment's TOML file.
        out: Where to write a run folder, if anywhere.
        progress: Called after each round, with its record and the number of rounds planned.
        settings: Any flag of `unalike run`. `model` may also be a function that returns a module.
    """
    given = {key: value for key, value in (settings | {"data": data}).items() if value is not None}
    if (path := experiment_file(data)) is not None:
        del given["data"]
        given = _from_file(path, given)
        stated = given.pop("out", None)
        out = stated if stated is not None and (out is None or out is ANYWHERE) else out
    if out is ANYWHERE:
        out = files.unused_folder("run")
    if out is not None:
        files.check_free(Path(out))
    built = simulation.build(*simulation.separate(given))
    federations.tell(built.federation)
    if out is None:
        result = Run(built, None)
        result._play(progress)
        return result
    profile = measure(built.federation).to_dict()
    documents = {PROFILE: profile, ENCODING: _encoding(built)}
    folder = RunFolder.create(Path(out), built.settings.values, _record(built), documents)
    log.info("Writing to %s", folder.path)
    with folder.locked():
        result = Run(built, folder)
        result._play(progress)
    return result


def resume(
    folder: str | os.PathLike[str], *, progress: Progress | None = None, **settings: Any
) -> Run:
    """Finish the run in a folder, or extend it to `rounds`. A finished run is simply opened.

    Args:
        settings: `rounds`, `workers` and `device` may change. Code, and whatever was first given as
            a Python object, must be given again as `data`, `public`, `model` or `method`.
    """
    store = RunFolder.open(Path(folder))
    stored, record = store.read_settings()
    given = {key: value for key, value in settings.items() if value is not None}
    for key in given:
        if key not in (*_FREE_ON_RESUME, *simulation.OBJECT_SETTINGS):
            if key in Experiment.model_fields:
                raise InputError(f"{key} cannot change in a run that has begun.")
            raise unknown("setting", key, (*_FREE_ON_RESUME, *simulation.OBJECT_SETTINGS))
    require_again(store.path / EXPERIMENT, stored, record, given)
    built = simulation.build(*simulation.separate(stored | given))
    _check_same(store.path, record, _record(built))
    with store.locked():
        snapshot = store.read_checkpoint(built.server.setup.device)
        if snapshot is not None:
            built.rounds.restore(snapshot)
        done = built.server.round
        if built.server.setup.rounds < done:
            raise InputError(f"{store.path} has already run {done} rounds; it cannot go back.")
        result = Run(built, store)
        if built.server.setup.rounds > done:
            store.withdraw_summary()
        result.history = store.rewind(done)
        store.write_settings(built.settings.values, _record(built))
        result._play(progress)
    return result


def experiment_file(data: Any) -> Path | None:
    """The path, if `data` names an experiment's TOML file."""
    only = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    named = isinstance(only, str | os.PathLike) and Path(only).suffix.lower() == ".toml"
    return Path(only) if named else None


def _from_file(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    stored = {key.lower().replace("-", "_"): value for key, value in read_toml(path).items()}
    record = stored.pop(RECORD, None)
    if record is not None or ((path.parent / ROUNDS).exists() and path.name == EXPERIMENT):
        require_again(path, stored, record or {}, given)
        if "seed" in given and stored.get("split_seed") == stored.get("seed"):
            stored.pop("split_seed", None)
    return stored | dict(given)


def require_again(
    path: Path, stored: Mapping[str, Any], record: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """Insist on being given what a run's file cannot hold, and any code that it names."""
    for key in record.get("objects", ()):
        if key not in given:
            raise InputError(f"The {key} of {path} was given in Python. Pass it again as {key}=.")
    checked = Experiment.of({key: stored.get(key) for key in _CODE_SETTINGS})
    for key in _CODE_SETTINGS:
        value = getattr(checked, key) or []
        specs = [value] if isinstance(value, str) else value
        if key not in given and code.names_code(specs):
            flags = " ".join(f"--{key} {text}" for text in specs)
            raise InputError(
                f"{path} names code, which runs only if you name it yourself. "
                f"If you trust it, add {flags}"
            )


def _encoding(built: Simulation) -> dict[str, Any]:
    """What `predict` needs, to read new data and to rebuild the models without the old."""
    federation = built.federation
    return {
        "format": FORMAT,
        "schema": dataclasses.asdict(federation.encoded.schema),
        "classes": federation.dataset.classes,
        "clients": federation.ids,
        "reader": federation.encoded.recipe,
    }


def _record(built: Simulation) -> dict[str, Any]:
    """What must be the same for a run to go on."""
    settings, objects = built.settings, built.objects
    layouts = [m.weights.layout.entries for m in built.server.setup.models.values()]
    models = repr(layouts) if "model" in objects else code.fingerprint(settings.model or [])
    parts = built.server.assembly.parts
    return {
        "objects": list(objects),
        "loss": code.fingerprint(filter(None, [settings.loss])),
        "data_checksum": built.federation.dataset.checksum,
        "split_checksum": built.federation.checksum,
        "model": code.digest(models) if "model" in objects else models,
        "method": "+".join(type(part).__name__ for part in parts)
        if "method" in objects
        else code.fingerprint([settings.method]),
    }


def _check_same(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    names = {
        "data_checksum": "data",
        "split_checksum": "split",
        "model": "model",
        "method": "method",
        "loss": "loss",
    }
    for key, name in names.items():
        if then.get(key) != now[key]:
            raise InputError(f"The {name} is not the one with which {folder} began.")
