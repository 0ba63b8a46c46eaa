"""Scores and seconds of whole commands that a new user types, each against its floor.

python benchmarks/first_runs.py [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
import time

README = (
    "--clients 100 --skew dirichlet:alpha=0.5 --model lenet "
    "--rounds 100 --cohort 10 --batch-size 10 --lr 0.05"
)
# The flags, and the least accuracy where that is the score.
RUNS = {
    "fashion-mnist": (README, 0.81),
    "heart-disease": ("", 0.74),
    "adult": ("--clients 10", 0.84),
    "sms-spam": ("--clients 10", 0.95),
    "mfeat": ("--clients 10", 0.93),
    "fsdd": ("", 0.70),
    "beijing-air-quality": ("", None),
    "shakespeare": ("", None),
}

if __name__ == "__main__":
    missed = []
    for name in sys.argv[1:] or RUNS:
        flags, floor = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "unalike", "run", name, *flags.split(), "--json"]
            began = time.perf_counter()
            done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
            seconds, summary = time.perf_counter() - began, json.loads(done.stdout)
        score = summary["global"][summary["score"]]
        print(f"| `{name}` | {summary['score']} {score:.4g} | {seconds:.0f} |", flush=True)
        missed += [name] * (score < (floor or 0))
    sys.exit(f"Under the floor: {', '.join(missed)}" if missed else 0)
