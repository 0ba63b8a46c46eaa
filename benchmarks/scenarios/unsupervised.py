"""Learning features without labels."""

from scenario import Sample, Scenario

FEW_LABELS = "unsup-pretrain:pretrain=0,labelled=0.05"

SCENARIOS = [
    Scenario(
        title="One row in twenty has a label",
        about=(
            "The baseline is FedAvg on the labelled rows alone. `unsup-pretrain` has the same "
            "labels. `furl` has about as many, on the public rows, and reads none of the clients'; "
            "without its dictionary and alignment it is SimCLR, averaged."
        ),
        data=Sample("mnist", 2000, side=14),
        settings={
            "skew": "dirichlet:alpha=0.5",
            "clients": 5,
            "public": 0.05,
            "model": "mlp:hidden=64",
            "rounds": 30,
            "batch_size": 40,
            "optimizer": "adam",
            "lr": 0.01,
        },
        baselines=[FEW_LABELS],
        methods=["unsup-pretrain:labelled=0.05", "furl", "furl:dictionary=0,beta=0"],
    ),
]
