"""Seconds to split and to measure: python benchmarks/splits.py"""

import time

import numpy as np

import unalike as ua
from unalike.study.catalogue import listing


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def labelled(rows):
    return ua.Dataset(np.zeros(rows, "f"), np.random.default_rng(0).integers(10, size=rows))


def main():
    fashion = ua.load("fashion-mnist")
    names = [i["name"] for i in listing("skews") if i["family"] in ("label", "quantity")]
    specs = [name for name in names if name != "exponential"]
    specs += [f"{name}:alpha=0.01" for name in names if "dirichlet" in name]
    specs.append("dirichlet:alpha=0.01,by=client")
    times = {
        spec: timed(lambda spec=spec: ua.split(fashion, spec, clients=10_000)) for spec in specs
    }
    slowest = max(times, key=times.get)
    both, fed = "label:level=0.5+quantity:level=0.3", ua.split(fashion, "dirichlet", clients=100)
    work = {
        "label and quantity dialled, 1,000 clients": lambda: ua.split(fashion, both, clients=1000),
        "the same with a feature level": lambda: ua.split(fashion, both + "+feature", clients=1000),
        "the default profile, 100 clients": lambda: ua.measure(fed).to_dict(),
    }
    for clients in (10_000, 100_000):
        many = ua.split(labelled(10 * clients), "dirichlet", clients=clients)
        work[f"label and quantity measures, {clients:,} clients of 10 rows"] = lambda many=many: (
            (profile := ua.measure(many)).label,
            profile.quantity,
        )
    print("| Work | Seconds |\n|---|---|")
    print(
        f"| slowest of {len(specs)} protocols, 10,000 clients: {slowest} | {times[slowest]:.2f} |"
    )
    for name, each in work.items():
        print(f"| {name} | {timed(each):.2f} |")


if __name__ == "__main__":
    main()
