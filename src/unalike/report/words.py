"""A profile in plain sentences, for the terminal and the page."""

from collections.abc import Iterator, Mapping
from typing import Any

_GRADES = ((0.02, "hardly"), (0.1, "a little"), (0.3, "clearly"), (0.6, "strongly"))
_SUBJECTS = {
    "label": "in their targets",
    "quantity": "in size",
    "feature": "in their inputs, for the same target",
    "modality": "in the modalities that they hold",
    "time": "in when their rows were made",
    "place": "in where their rows were made",
    "participation": "in how often they took part",
}


def axis_rows(profile: Mapping[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    """Each axis with its level, its p-value and a sentence."""
    for axis, subject in _SUBJECTS.items():
        if (found := profile.get(axis)) is not None:
            grade = next(
                (word for bound, word in _GRADES if found["level"] <= bound), "very strongly"
            )
            sentence = f"Clients differ {grade} {subject}"
            if found["level"] <= _GRADES[0][0]:
                sentence = f"Clients hardly differ {subject}"
            elif found["p_value"] > 0.05 and axis != "quantity":
                sentence = f"Clients differ {subject} no more than chance could explain"
            yield (
                axis,
                f"{found['level']:.3f}",
                _p(found["p_value"]),
                f"{sentence}{_detail(axis, profile)}.",
            )
    combined = profile["combined"]
    shares = sorted(combined["shares"].items(), key=lambda pair: -pair[1])
    made_of = ", ".join(f"{share:.0%} {axis}" for axis, share in shares if share >= 0.005)
    ending = f": {made_of}." if combined["bits"] >= 0.005 else "."
    yield "combined", f"{combined['level']:.3f}", "", f"{combined['bits']:.2f} bits in all{ending}"


def measure_rows(profile: Mapping[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    """Each further measure with its value, its mean under shuffling and its p-value."""
    for name, found in profile["measures"].items():
        value, chance = (
            "" if found.get(k) is None else f"{found[k]:.4g}" for k in ("value", "shuffled")
        )
        yield name, value, chance, _p(found.get("p_value"))


def _detail(axis: str, profile: Mapping[str, Any]) -> str:
    found = profile[axis]
    if axis == "label":
        return (
            f" (Hellinger {found['hellinger']:.3f}, Jensen-Shannon {found['jensen_shannon']:.3f})"
        )
    if axis == "quantity":
        return f": {min(profile['sizes']):,} to {max(profile['sizes']):,} rows"
    if axis == "time" and found["drift"]["p_value"] <= 0.05:
        return f"; within a client, targets drift at a level of {found['drift']['level']:.2f}"
    return ""


def _p(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}" if value >= 0.001 else "<0.001"
