"""A process that compiles many shapes stays within Linux's limit on memory mappings."""

import subprocess
import sys

import pytest

from jaxsel import limits

# Another process, so that the other tests keep their compiled programs.
SCRIPT = """
import pathlib, sys
import numpy as np
from jaxsel import limits
from jaxsel.runtime import compilation
from jaxsel.runtime.backend import Backend

double, backend = compilation.CompiledFunction(lambda x: 2 * x), Backend.choose("cpu")
double(backend, np.ones(1))
limits.MAX_MAPPINGS = pathlib.Path(sys.argv[1])
limits.MAX_MAPPINGS.write_text(str(limits.MAPPINGS.read_text().count("\\n") + 60))
compilation.MIN_FREE_MAPPINGS = compilation._evictor.min_free_count = 30
for size in range(2, 50):
    assert np.asarray(double(backend, np.ones(size))).sum() == 2 * size
    assert limits.count_free_mappings() > 0, size
"""


@pytest.mark.skipif(not limits.MAPPINGS.exists(), reason="needs Linux")
def test_programs_are_evicted_before_the_mappings_run_out(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "max_map_count"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
