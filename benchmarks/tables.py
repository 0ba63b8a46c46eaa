"""Seconds and peak memory of `unalike measure` on a CSV file of 50 columns.

python benchmarks/tables.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = (100_000, 1_000_000)


def write(path, rows):
    """40 numbers with gaps, 7 categories, a date, 100 sites and a label."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    draw = np.random.default_rng(0)
    columns = {
        f"x{k}": pa.array(draw.normal(size=rows).round(4), mask=draw.random(rows) < 0.02)
        for k in range(40)
    }
    columns |= {f"c{k}": draw.choice([f"kind {j}" for j in range(12)], rows) for k in range(7)}
    columns["day"] = np.datetime64("2020-01-01") + draw.integers(1500, size=rows)
    columns |= {"site": draw.integers(100, size=rows), "y": draw.integers(2, size=rows)}
    pyarrow.csv.write_csv(pa.table(columns), path)


def main():
    print("| Rows | File, MB | Seconds | Peak MiB |\n|---|---|---|---|")
    for rows in ROWS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.csv"
            subprocess.run([sys.executable, __file__, path, str(rows)], check=True)
            flags = ["measure", path, "--target", "y", "--client-column", "site"]
            began = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, "-m", "unalike", *flags], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0
            seconds, size = time.perf_counter() - began, path.stat().st_size
            print(f"| {rows:,} | {size / 1e6:.0f} | {seconds:.1f} | {usage.ru_maxrss / 1024:.0f} |")


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
