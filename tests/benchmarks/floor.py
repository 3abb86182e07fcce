"""The time spent inside the backbone's forward passes, and inside backward passes.

As a script, `floor.py FILE ARGUMENTS...` runs `sfda-engine ARGUMENTS...` and writes that to FILE.
"""

import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock


class NetworkClock(ExitStack):
    def __enter__(self):
        import torch

        from sfda_engine.model.runtime import Runtime

        self._spans = []
        for owner, name in (
            (Runtime, "run"),
            (torch.autograd, "backward"),
            (torch.autograd, "grad"),
        ):
            self.enter_context(mock.patch.object(owner, name, self._timed(getattr(owner, name))))
        return self

    def _timed(self, function):
        def timed(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            self._spans.append((started, time.perf_counter() - started))
            return result

        return timed

    def since(self, moment):
        return sum(seconds for started, seconds in self._spans if started >= moment)


if __name__ == "__main__":
    from sfda_engine.cli.main import main

    file = Path(sys.argv.pop(1))
    file.write_text("0")
    if sys.argv[1] == "report":  # It imports no torch, so neither may we.
        main()
    with NetworkClock() as clock:
        try:
            main()
        finally:
            file.write_text(str(clock.since(0)))
