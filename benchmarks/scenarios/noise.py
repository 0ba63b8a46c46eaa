"""Wrong labels."""

from scenario import Sample, Scenario

DATA = Sample("mnist", 3000, side=14)
SETTINGS = {
    "clients": 10,
    "public": 0.05,
    "model": "mlp:hidden=64",
    "rounds": 20,
    "batch_size": 30,
    "lr": 0.4,
}
LABELS = "Test and public labels are right. Tuning sees validation labels as wrong as the rest."

SCENARIOS = [
    Scenario(
        title="Wrong labels on most clients",
        about=f"Eight of ten clients have 10% to 80% of their labels changed at random. {LABELS} "
        "`sample-selection` trains on half as many rows as the others. The filter of `feddiv` "
        "also drops right labels that this small model finds hard, and more in later rounds.",
        data=DATA,
        settings={"skew": "iid+label-noise:rate=0.8,fraction=0.8", **SETTINGS},
        methods=[
            "fed-dr-filter",
            "feddiv",
            "fedln-akd",
            "fedln-nnc",
            "fedlnl",
            "loss-reweight",
            "sample-selection",
        ],
    ),
    Scenario(
        title="A few clients with random labels",
        about=f"Three of ten clients have labels that say nothing of the picture. {LABELS}",
        data=DATA,
        settings={"skew": "iid+label-noise:rate=0.9,fraction=0.3,vary=false", **SETTINGS},
        methods=["fedln-na", "fedned", "safe"],
        trials=4,
    ),
]
