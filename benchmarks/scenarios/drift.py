"""Server optimisers, and corrections for drift."""

from scenario import Sample, Scenario

DIGITS = Sample("mnist", 2000, side=14)
TWO_CLASSES = {
    "skew": "pathological:classes=2",
    "clients": 10,
    "model": "mlp:hidden=32",
    "rounds": 20,
    "epochs": 2,
    "batch_size": 20,
    "lr": 0.4,
}
UNEVEN = TWO_CLASSES | {"skew": "dirichlet:alpha=0.1", "clients": 20, "lr": 0.7}

SCENARIOS = [
    Scenario(
        title="Label skew, with long local training",
        about="Each client holds two of the ten digits, and takes many steps between averages.",
        data=DIGITS,
        settings=TWO_CLASSES,
        methods=[
            *("fedavgm", "fedadam", "fedyogi", "fedadagrad"),
            *("fedprox", "scaffold", "feddyn", "fedcurv"),
        ],
    ),
    Scenario(
        title="Label skew, with few clients in a round",
        about="A round sees only some of the classes, so the shared model can forget the others.",
        data=DIGITS,
        settings=UNEVEN
        | {"cohort": 5, "model": "mlp:hidden=32x32", "rounds": 30, "lr": 0.35, "public": 0.05},
        methods=["fednar", "fedsam", "fedlc", "fedntd", "fedgkd", "moon", "fedmlb", "fedcl"],
        last=5,
    ),
    Scenario(
        title="Unequal numbers of local steps",
        about="Clients differ in their digits and in size, so the large ones take many more steps.",
        data=DIGITS,
        settings=UNEVEN | {"clients": 10},
        methods=["fednova"],
    ),
    Scenario(
        title="Fine-tuning under label skew",
        about="Each client is scored on its own mix of digits.",
        data=DIGITS,
        settings=UNEVEN,
        methods=["fedavg-ft"],
        judged="personal",
    ),
]
