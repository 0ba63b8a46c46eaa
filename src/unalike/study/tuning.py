"""Search a method's learning rate and options, on validation rows alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from unalike.core import spec
from unalike.core.errors import InputError, require
from unalike.study import catalogue, simulation
from unalike.study.results import Run

# Each value is searched between its default over this and times this.
_REACH = 10


def tune(values: Mapping[str, Any], trials: int, tell: Callable[[], None]) -> dict[str, Any]:
    """The best `lr` and `method` of so many trials. The first is the settings as they are.

    An option that the user stated is left alone.
    """
    optuna = require("optuna", extra="tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    named = isinstance(values["method"], str)
    terms = spec.parse(values["method"]) if named else []
    defaults = {"lr": float(simulation.separate(values)[0].lr)}
    for place, term in enumerate(terms):
        entry, stated = catalogue.method_entry(term.name), set(map(spec.canonical, term.options))
        free = (name for name in entry.facts.get("tuned", ()) if spec.canonical(name) not in stated)
        defaults |= {f"{place}.{name}": entry.options[name].default for name in free}

    def settings_of(drawn: Mapping[str, float]) -> dict[str, Any]:
        written = [dict[str, Any](term.options) for term in terms]
        for key, value in drawn.items():
            place, _, name = key.partition(".")
            if name:
                written[int(place)][name] = float(f"{value:.3g}")
        method = "+".join(spec.write(t.name, o) for t, o in zip(terms, written, strict=True))
        return {"lr": float(f"{drawn['lr']:.3g}")} | ({"method": method} if named else {})

    def objective(trial: Any) -> float:
        drawn = {
            k: trial.suggest_float(k, v / _REACH, v * _REACH, log=True) for k, v in defaults.items()
        }
        held = {"validation_fraction": values.get("validation_fraction") or simulation.VALIDATION}
        quiet = {"eval_every": None if values.get("patience") else values["rounds"], "track": None}
        trying = simulation.separate({**values, **held, **quiet, **settings_of(drawn)})
        try:
            run = Run(simulation.build(*trying, lanes=1), None)
        except InputError:
            if not trial.number:
                raise
            return -math.inf  # a value beyond what its option accepts
        finally:
            tell()
        run._play(None)
        task, selected = run._built.server.setup.task, run.summary.get("selected")
        if run.summary["status"] != "finished" or selected is None:
            return -math.inf
        score: float = selected["validation"]["personal"][task.main_score]
        return score if task.higher_is_better else -score

    sampler = optuna.samplers.TPESampler(
        seed=values["seed"] % 2**32, n_startup_trials=max(trials // 3, 3)
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(defaults)
    study.optimize(objective, trials)
    return settings_of(study.best_params)
