"""Learning features without labels."""

from scenario import Sample, Scenario

FEW_LABELS = "unsup-pretrain:pretrain=0,labelled=0.05"
CONTRASTIVE = ["furl", "furl:dictionary=0,beta=0"]

SCENARIOS = [
    Scenario(
        title="One row in twenty has a label",
        about=(
            "The baseline is FedAvg on the labelled rows alone. `unsup-pretrain` has the same "
            "labels. `furl` has about as many, on the public rows, and reads none of the clients'; "
            "without its dictionary and alignment it is SimCLR, averaged. An epoch without labels "
            "has twenty times as many rows, so there are fewer of them."
        ),
        data=Sample("mnist", 2000, side=14),
        settings={
            "skew": "pathological:classes=4",
            "clients": 5,
            "public": 0.05,
            "model": "mlp:hidden=64",
            "rounds": 16,
            "epochs": 10,
            "batch_size": 64,
            "lr": 0.9,
        },
        baselines=[FEW_LABELS],
        methods=["unsup-pretrain:labelled=0.05,epochs=3", *CONTRASTIVE],
        overrides={
            method: {"epochs": 1, "optimizer": "adam", "lr": 0.005} for method in CONTRASTIVE
        },
        trials=4,
    ),
]
