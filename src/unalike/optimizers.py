"""Local optimisers, for `optimizer=`, and rate schedules, for `schedule=`."""

from unalike.core.optimizers import adam, adamw, constant, cosine, exponential, rmsprop, sgd, step

__all__ = ["adam", "adamw", "constant", "cosine", "exponential", "rmsprop", "sgd", "step"]
