"""Every plugin's losses and weights on toy data, to hold a change of the engine to them.

    python tests/benchmarks/recordings.py FILE

It writes FILE if that is missing, and otherwise prints how far today's runs are from it.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from sfda_engine import InputError
from sfda_engine.plugin.discovery import installed
from sfda_engine.testing import conformance

FILE = Path(sys.argv[1])
kept = torch.load(FILE) if FILE.exists() else {"source": conformance._source_model()}
for name in installed():
    for depth in ("all", 1, "head"):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(conformance, "_source_model", lambda: kept["source"]),
        ):
            bench = conformance.Bench(Path(folder), [name], {})
            try:
                found = bench.run(depth=depth, set=bench.short(depth))
            except InputError:
                continue
            lines = map(json.loads, (bench.last / "metrics.jsonl").read_text().splitlines())
            found["losses"] = torch.tensor([0, *(x for r in lines for x in r["losses"].values())])
        then = kept.setdefault(f"{name} {depth}", found)
        print(name, depth, max(float((found[key] - then[key]).abs().max()) for key in then))
if not FILE.exists():
    torch.save(kept, FILE)
