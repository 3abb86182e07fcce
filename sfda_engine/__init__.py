"""Adapt a trained image classifier to a new domain from unlabelled images.

These names, `sfda_engine.functional` and `sfda_engine.testing` are the public API. They load on
first use, so that a plugin's manifest and `sfda-engine --help` import no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sfda_engine.api.adaptation import adapt as adapt
    from sfda_engine.api.adaptation import train_source as train_source
    from sfda_engine.api.inference import evaluate as evaluate
    from sfda_engine.api.inference import predict as predict
    from sfda_engine.api.suggestion import suggest as suggest
    from sfda_engine.benchmarking.runner import benchmark as benchmark
    from sfda_engine.errors import InputError as InputError
    from sfda_engine.errors import PluginError as PluginError
    from sfda_engine.errors import TrainingError as TrainingError
    from sfda_engine.hooks.context import Context as Context
    from sfda_engine.hooks.head import Head as Head
    from sfda_engine.hooks.head import Layer as Layer
    from sfda_engine.hooks.marks import during as during
    from sfda_engine.hooks.marks import hookimpl as hookimpl
    from sfda_engine.hooks.network import AdaptableNetwork as AdaptableNetwork
    from sfda_engine.hooks.preprocessing import Preprocessing as Preprocessing
    from sfda_engine.hooks.setup import Setup as Setup
    from sfda_engine.hooks.stage import Phase as Phase
    from sfda_engine.hooks.stage import Stage as Stage
    from sfda_engine.hooks.stage import Stream as Stream
    from sfda_engine.hooks.step import Step as Step
    from sfda_engine.hooks.values import Batch as Batch
    from sfda_engine.hooks.values import Outputs as Outputs
    from sfda_engine.hooks.values import Parameter as Parameter
    from sfda_engine.hooks.values import PseudoLabels as PseudoLabels
    from sfda_engine.model.exporting import export as export
    from sfda_engine.model.network import Network as Network
    from sfda_engine.model.storage import load_model as load_model
    from sfda_engine.plugin.manifest import Manifest as Manifest
    from sfda_engine.results.comparison import report as report
    from sfda_engine.results.summary import Result as Result
    from sfda_engine.settings import Settings as Settings

_EXPORTS = {
    "api.adaptation": ["adapt", "train_source"],
    "api.inference": ["evaluate", "predict"],
    "api.suggestion": ["suggest"],
    "benchmarking.runner": ["benchmark"],
    "errors": ["InputError", "PluginError", "TrainingError"],
    "hooks.context": ["Context"],
    "hooks.head": ["Head", "Layer"],
    "hooks.marks": ["during", "hookimpl"],
    "hooks.network": ["AdaptableNetwork"],
    "hooks.preprocessing": ["Preprocessing"],
    "hooks.setup": ["Setup"],
    "hooks.stage": ["Phase", "Stage", "Stream"],
    "hooks.step": ["Step"],
    "hooks.values": ["Batch", "Outputs", "Parameter", "PseudoLabels"],
    "model.network": ["Network"],
    "model.exporting": ["export"],
    "model.storage": ["load_model"],
    "plugin.manifest": ["Manifest"],
    "results.comparison": ["report"],
    "results.summary": ["Result"],
    "settings": ["Settings"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
