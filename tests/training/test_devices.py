import subprocess
import sys
from pathlib import Path


def test_runs_keep_a_gpus_rules():
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", here / "on_mock_gpu.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=here)
    assert done.returncode == 0, done.stdout
