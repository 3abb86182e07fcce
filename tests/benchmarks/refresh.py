"""One plugin's pseudo-labels for 55,000 images, as in VisDA-C: refresh.py NAME prints the time."""

import pkgutil
import sys
import time
from types import SimpleNamespace

import torch

from sfda_engine import Outputs, PseudoLabels
from sfda_engine.plugin.discovery import find

torch.manual_seed(0)
backbone, target = (
    torch.rand(55_000, 2048),
    Outputs(torch.randn(55_000, 256), torch.randn(55_000, 12)),
)
setup = SimpleNamespace(sizes={}, classes=12, open_set=False, prior_given=True)
context = SimpleNamespace(
    target=target,
    class_prior=torch.full((12,), 1 / 12),
    setup=setup,
    stage=SimpleNamespace(name="adapt", on_features=True),
    epoch=0,
    guide=None,
    guide_scores=None,
    prior_settled=True,
    blank=torch.zeros(55_000, dtype=torch.bool),
    backbone_features=backbone.clone,
)
started = time.perf_counter()
if sys.argv[1] != "nothing":
    manifest = find(sys.argv[1]).load()
    plugin = pkgutil.resolve_name(manifest.factory)(manifest.settings())
    plugin.pseudo_labels(context, PseudoLabels(target.probabilities, torch.ones(55_000)))
print(time.perf_counter() - started)
