"""Server optimisers, and corrections for drift."""

from scenario import Sample, Scenario

SCENARIOS = [
    Scenario(
        title="Label skew, with long local training",
        about="Each client holds two of the ten digits, and takes many steps between averages.",
        data=Sample("mnist", 2000, side=14),
        settings={
            "skew": "pathological:classes=2",
            "clients": 10,
            "model": "mlp:hidden=32",
            "rounds": 20,
            "epochs": 2,
            "batch_size": 20,
            "lr": 0.4,
        },
        methods=["fedadam", "fedprox", "scaffold"],
    ),
]
