"""The manual's examples and the notebooks, each run in an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.validation

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(<!-- not run.*?-->\n)?```(python|sh|toml)\n(.*?)```", re.S)
# The benchmarks' commands need peers and outside data.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/benchmarks.md"})]


def convert_to_script(page):
    """Convert a page's examples into one Python program."""
    steps = {
        "python": lambda code: code,
        "sh": lambda code: f"subprocess.run(['sh', '-ec', {code!r}], check=True)",
        "toml": lambda code: f"pathlib.Path('study.toml').write_text({code!r})",
    }
    blocks = BLOCK.findall(page.read_text())
    return "\n".join(steps[language](code) for skipped, language, code in blocks if not skipped)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if convert_to_script(x)], ids=lambda page: page.stem
)
def test_examples_run_and_converge(page, tmp_path):
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    (tmp_path / "page.py").write_text(f"import pathlib, subprocess\n{convert_to_script(page)}")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "XDG_CACHE_HOME": str(tmp_path.parent / "cache")}
    command = [sys.executable, "page.py"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "ConvergenceWarning" not in process.stderr


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/notebooks/*.ipynb")), ids=lambda x: x.stem
)
def test_notebooks_run_and_draw(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("ConvergenceWarning" in output.get("text", "") for output in outputs)
