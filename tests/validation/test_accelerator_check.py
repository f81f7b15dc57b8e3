import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_accelerator.py"


@pytest.mark.validation
def test_a_rehearsal_passes_its_checks_and_times_every_kind_of_stage(tmp_path):
    command = [sys.executable, SCRIPT, "--rehearse", "--out", tmp_path / "card.md"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = (tmp_path / "card.md").read_text("utf-8")
    assert table.count("passed") == 4 and table.count(" converged") == 3
    assert "as a rehearsal" in table and "as fast" in table
