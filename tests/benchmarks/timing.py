"""Timing whole processes, for the scripts beside this file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Timed:
    seconds: float
    peak_gb: float
    output: str


def timed(*command):
    """Run a Python script or module. The peak is its largest process's, or ours if that is more."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise SystemExit(f"failed: {' '.join(map(str, command))}")
        output.seek(0)
        return Timed(seconds, usage.ru_maxrss / 2**20, output.read())


def engine(command, out, *options):
    """Time `run` or `train-source`, and return its summary too."""
    process = timed("-m", "sfda_engine", command, *options, "--out", out, "--quiet")
    return process, json.loads(Path(out, "summary.json").read_text())


def data_folder():
    if "SFDA_DATA" not in os.environ:
        raise SystemExit("Set SFDA_DATA to the folder that holds digits/ and office31/.")
    return Path(os.environ["SFDA_DATA"]).resolve()
