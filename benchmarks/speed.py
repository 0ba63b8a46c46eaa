"""Seconds a round of unalike and of the baseline, alternated, each in a process of its own.

    python benchmarks/speed.py [WORKLOAD ...] [--repeats 3] [--device cuda]

Both train the same clients on the same batches from the same weights, and the gap between their
final weights is shown as a share of the distance that training moved them.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import baseline
import numpy as np
import torch
from workloads import LR, WORKLOADS

import unalike as ua
from unalike.core.seeds import generator
from unalike.engine.batches import batch_order

FORKED = []


def private_mib_of_children():
    """What this process's children hold beyond the pages that they share with it."""
    ids = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    lines = [line for k in ids for line in Path(f"/proc/{k}/smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024


def ours(workload, federation, device):
    def progress(record, rounds):
        if record["round"] == rounds:
            FORKED.append(private_mib_of_children())

    result = ua.run(
        federation,
        model=workload.model,
        rounds=workload.rounds,
        cohort=workload.cohort,
        batch_size=workload.batch_size,
        lr=LR,
        eval_every=workload.rounds,
        device=device,
        progress=progress,
    )
    return [entry["seconds"] for entry in result.history], list(result.model.parameters())


def theirs(workload, federation, device):
    def orders(number):
        draw = generator(0, "server", "", "cohort", number)
        for client in draw.choice(workload.clients, workload.cohort, replace=False).tolist():
            rows = federation.indices(client)
            yield rows[batch_order((0, "", number, client, 0), len(rows))]

    rounds = [list(orders(number)) for number in range(1, workload.rounds + 1)]
    x, y = federation.dataset.train.take(torch.arange(len(federation.dataset)))
    processes = len(os.sched_getaffinity(0)) if device == "cpu" else 1
    torch.backends.cudnn.allow_tf32 = False
    return baseline.run(workload, x, y, rounds, processes=processes, device=device)


def contest(contestant, name, device, path):
    """Runs in the contestant's own process."""
    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    federation = ua.split("fashion-mnist", "dirichlet:alpha=0.5", clients=workload.clients)
    seconds, weights = {"unalike": ours, "baseline": theirs}[contestant](
        workload, federation, device
    )
    np.save(path, torch.cat([w.detach().cpu().flatten() for w in weights]).numpy())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 + sum(FORKED)
    print(json.dumps({"seconds": seconds, "peak_mib": peak}))


def measure(contestant, name, device):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "weights.npy"
        began = time.perf_counter()
        command = [
            sys.executable,
            __file__,
            name,
            "--device",
            device,
            "--as",
            contestant,
            str(path),
        ]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        found["other"] = time.perf_counter() - began - sum(found["seconds"])
        return found | {"round": statistics.median(found["seconds"][1:]), "weights": np.load(path)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--as", dest="contestant", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        contest(options.contestant[0], options.workloads[0], options.device, options.contestant[1])
        return
    print("| Workload | Baseline, s | unalike, s | Ratio (range) | Peak MiB | Gap in weights |")
    print("|---|---|---|---|---|---|")
    for name in options.workloads:
        pairs = [
            (measure("baseline", name, options.device), measure("unalike", name, options.device))
            for _ in range(options.repeats)
        ]
        ratios = [plain["round"] / own["round"] for plain, own in pairs]
        slow, fast = (statistics.median(pair[k]["round"] for pair in pairs) for k in (0, 1))
        torch.manual_seed(0)
        start = torch.cat([p.detach().flatten() for p in WORKLOADS[name].model().parameters()])
        plain, own = (found["weights"] for found in pairs[0])
        gap = np.linalg.norm(plain - own) / np.linalg.norm(plain - start.numpy())
        print(
            f"| `{name}` | {slow:.3g} | {fast:.3g} | {statistics.median(ratios):.1f}× "
            f"({min(ratios):.1f}–{max(ratios):.1f}) | {max(p[1]['peak_mib'] for p in pairs):.0f} "
            f"| {gap:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
