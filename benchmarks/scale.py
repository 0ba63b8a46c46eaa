"""Memory and seconds a round with very many clients of five rows, under a stateful method.

    python benchmarks/scale.py [--clients 10000 1000000] [--rounds 1000] [--method scaffold]

Each size runs in a process of its own, and writes a run folder. A round's time takes in its share
of the checkpoints.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import unalike as ua

ROWS, FEATURES, CLASSES, COHORT = 5, 20, 4, 1000


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def one(clients, rounds, method):
    draw = np.random.default_rng(0)
    x = draw.standard_normal((clients * ROWS, FEATURES), np.float32)
    y = (x @ draw.standard_normal((FEATURES, CLASSES), np.float32)).argmax(1)
    marks = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = ua.run(
            ua.Dataset(x, y),
            clients=clients,
            cohort=COHORT,
            model="linear",
            method=method,
            rounds=rounds,
            eval_every=rounds,
            out=Path(folder, "run"),
            progress=lambda *_: marks.append((time.perf_counter(), resident_mib())),
        )
        whole = time.perf_counter() - began
        stored = sum(path.stat().st_size for path in Path(folder, "run/checkpoint").iterdir())
    # The last round scores, and the first tenth fills the memory that states may take.
    (start, early), (end, late) = marks[rounds // 10], marks[-2]
    return {
        "clients": clients,
        "seconds a round": round((end - start) / (rounds - 2 - rounds // 10), 3),
        "MiB after a tenth": round(early),
        "MiB before the last round": round(late),
        "peak MiB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024),
        "checkpoint MiB": round(stored / 2**20),
        "seconds in all": round(whole),
        "accuracy": round(run.summary["global"]["accuracy"], 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--method", default="scaffold")
    options = parser.parse_args()
    if len(options.clients) == 1:
        print(json.dumps(one(options.clients[0], options.rounds, options.method)))
    for clients in options.clients if len(options.clients) > 1 else ():
        flags = f"--clients {clients} --rounds {options.rounds} --method {options.method}"
        subprocess.run([sys.executable, __file__, *flags.split()], check=True)
