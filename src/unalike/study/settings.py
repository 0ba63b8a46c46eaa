"""Every setting of an experiment, stated once: each is a flag, a keyword and a TOML key."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from unalike.core.errors import InputError, unknown
from unalike.core.options import BelowOne, Count, Positive, validate

MAX_TOML_BYTES = 2**20
# Not a setting: what a run or federation folder records beside its settings.
RECORD = "record"
FORMAT = 1

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Specs = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


def _setting(default: Any, help: str) -> Any:
    return Field(default, description=help)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Checked settings. A value of None leaves the default."""
        hints = get_type_hints(cls, include_extras=True)
        checked = {}
        for written, value in values.items():
            key = written.lower().replace("-", "_")
            if key not in cls.model_fields:
                raise unknown("setting", written, cls.model_fields)
            if value is not None:
                checked[key] = validate(value, hints[key], name=key)
        return cast(Self, cls.model_construct(**checked))

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were stated, as opposed to left to their defaults."""
        return {
            key: getattr(self, key)
            for key in type(self).model_fields
            if key in self.model_fields_set
        }

    @property
    def values(self) -> dict[str, Any]:
        """Every setting that has a value."""
        return {key: value for key, value in self if value is not None}

    def having(self, **values: Any) -> Self:
        return self.model_copy(update=values)


class Loading(Settings):
    """How the data is read."""

    data: Specs | None = _setting(None, "A named set or a federation folder.")
    standardise: bool = _setting(
        False, "Centre a named image set, in place of scaling it to [0, 1]."
    )


class Splitting(Loading):
    """How it is dealt to clients."""

    clients: Count | None = _setting(None, "How many clients to split into; 10 by default.")
    skew: str | None = _setting(None, "How to split, e.g. dirichlet:alpha=0.5; iid by default.")
    test_fraction: BelowOne = _setting(
        0.2, "Each client's test share, if the data has no test split."
    )
    seed: Seed = _setting(0, "Every random choice is derived from it.")
    split_seed: Seed | None = _setting(None, "A seed for the split alone; by default the same.")


class Experiment(Splitting):
    """How it is trained."""

    validation_fraction: BelowOne = _setting(0.0, "The share of training rows kept for validation.")
    public: BelowOne | str | None = _setting(
        None, "Public data: a share to set aside, or other data."
    )
    model: Specs | None = _setting(None, "A model or file.py:Net. Several are dealt in turn.")
    method: str = _setting("fedavg", "A method, or several joined with +.")
    rounds: Count = _setting(20, "How many times the server updates.")
    cohort: Count | None = _setting(None, "Clients that train in a round; by default all.")
    epochs: Count = _setting(1, "Passes over a client's rows in a round.")
    batch_size: Count = _setting(32, "Rows in a local step.")
    lr: Positive = _setting(0.05, "The local learning rate.")
    optimizer: Specs = _setting(["sgd"], "The local optimiser. Several are dealt in turn.")
    schedule: Specs = _setting(["constant"], "How the rate changes. Several are dealt in turn.")
    eval_every: Count | None = _setting(
        None, "Rounds between evaluations; by default about 20 in all."
    )
    fleet: str = _setting("ideal", "The simulated devices and links.")
    device: str = _setting("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")
    backend: Literal["local"] = _setting("local", "Where clients run.")
    workers: Count | None = _setting(None, "Cores to use; by default all.")
    width: Count | None = _setting(None, "Clients in a stack, on average; 1 turns stacking off.")


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's keys, once its `format`, if it has one, is known to be readable."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} is larger than {MAX_TOML_BYTES:,} bytes.")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if (written := values.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {written!r}; this version reads format {FORMAT}.")
    return values
