"""Timing whole processes, for the scripts beside this file."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Timed:
    seconds: float
    peak_gb: float
    output: str


def timed(*command):
    """Run a Python script or module. The peak is its largest process's."""
    # A child's peak starts at its parent's, so this small script stands between them.
    done = subprocess.run([sys.executable, __file__, *map(str, command)], stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return Timed(**json.loads(done.stdout))


def engine(command, out, *options):
    """Time `run` or `train-source`, and return its summary too."""
    process = timed("-m", "sfda_engine", command, *options, "--out", out, "--quiet")
    return process, json.loads(Path(out, "summary.json").read_text())


def data_folder():
    if "SFDA_DATA" not in os.environ:
        raise SystemExit("Set SFDA_DATA to the folder that holds digits/ and office31/.")
    return Path(os.environ["SFDA_DATA"]).resolve()


if __name__ == "__main__":
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, *sys.argv[1:]], text=True)
    seconds = time.perf_counter() - started
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(json.dumps(vars(Timed(seconds, peak_gb, output))))
