import pytest

import sfda_engine
from helpers import BRIEF, image_tree


@pytest.fixture
def fill(tmp_path):
    image_tree(tmp_path / "data/day", 48)
    image_tree(tmp_path / "data/dusk", 48, seed=1, shifted=True)

    def fill(out="out", **options):
        defaults = {"data": tmp_path / "data", "method": ["source-only", "shot"], "seeds": 2}
        return sfda_engine.benchmark(out=tmp_path / out, quiet=True, **defaults | BRIEF | options)

    return fill
