import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import settings

import sfda_engine
from sfda_engine.testing import toy
from sfda_engine.testing.conformance import Bench

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # They share the cores.
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFDA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    """So that no test's random weights depend on the tests before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    if "SFDA_DATA" not in os.environ:
        pytest.skip("set SFDA_DATA to a folder with digits/ and office31/")
    return Path(os.environ["SFDA_DATA"]).resolve()


@pytest.fixture(scope="session")
def pretrained():
    def fetch(name):
        try:
            hf_hub_download(f"timm/{name}", "model.safetensors")
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")
        return name

    return fetch


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A folder with source.npz, target.npz, and `model`, which is trained on the first."""
    folder = tmp_path_factory.mktemp("stripes")
    toy.save(folder / "target.npz", *toy.stripes(96, seed=1, shifted=True))
    source = toy.save(folder / "source.npz", *toy.stripes(192, seed=0))
    sfda_engine.train_source(
        source, backbone="lenet-bn", image_size=16, epochs=20, out=folder / "model", quiet=True
    )
    return folder


@pytest.fixture
def run_defaults(stripes):
    data = {"checkpoint": stripes / "model", "target": stripes / "target.npz"}
    return data | {"plugin": "shot", "epochs": 2, "quiet": True, "report": False, "device": "cpu"}


@pytest.fixture
def run(run_defaults, tmp_path):
    """`adapt` on the stripes, briefly. Options override its own."""
    numbers = iter(range(1000))

    def run(**options):
        out = tmp_path / f"run{next(numbers)}"
        return sfda_engine.adapt(**{"out": out, **run_defaults, **options})

    return run


@pytest.fixture
def no_guard(run_defaults):
    """For tests of mechanics: on toy data, the guard may rightly undo what they compare."""
    run_defaults["guard"] = "off"


@pytest.fixture
def bench(tmp_path):
    """Short runs of some plugins, given just what they need."""
    numbers = iter(range(1000))

    def bench(*plugins, **settings):
        folder = tmp_path / f"bench{next(numbers)}"
        folder.mkdir()
        return Bench(folder, list(plugins), settings)

    return bench
