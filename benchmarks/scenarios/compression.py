"""Codecs and factors."""

from scenario import Sample, Scenario

DIGITS = Sample("mnist", 2000, test=1000, side=14)
COMMON = {"skew": "dirichlet:alpha=1", "clients": 10, "batch_size": 20, "lr": 0.3}

SCENARIOS = [
    Scenario(
        title="A thin uplink",
        about=(
            "Uploads are rationed to what five rounds of FedAvg send, and downloads are free. A "
            "run stops after 40 rounds even if it has bytes left."
        ),
        data=DIGITS,
        settings=COMMON | {"model": "mlp:hidden=32", "rounds": 40},
        methods=["topk-ef", "qsgd", "z-signfedavg"],
        within={"bytes_up": 1_350_000},
    ),
    Scenario(
        title="A thin link both ways",
        about=(
            "All traffic is rationed to what five rounds of FedAvg send and receive. `fedhm` is "
            "made for weak devices and large layers: here it saves few bytes, and at the rate that "
            "tuning picks, some seeds diverge."
        ),
        data=DIGITS,
        settings=COMMON | {"model": "mlp:hidden=32x32", "rounds": 40, "eval_every": 1},
        methods=["signsgd", "stc", "lfl", "sparse-recon", "fedhm:whole=0"],
        overrides={"signsgd": {"rounds": 120, "eval_every": 10}, "fedhm:whole=0": {"rounds": 9}},
        within={"bytes": 3_150_000},
    ),
    Scenario(
        title="A thin link, and a model for each client",
        about=(
            "The same ration, for clients that each end with a model of their own. `fed-qssl` "
            "learns its features without labels, while the baselines read them all. In so few "
            "steps its features are no better than the untrained ones."
        ),
        data=DIGITS,
        settings=COMMON | {"model": "mlp:hidden=32x32", "rounds": 20},
        methods=["factorized-fl", "fed-qssl"],
        overrides={"fed-qssl": {"public": 0.1, "rounds": 10, "eval_every": 5}},
        baselines=("fedavg", "local"),
        judged="personal",
        within={"bytes": 3_150_000},
    ),
]
