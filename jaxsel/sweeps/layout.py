"""The names of the files in a sweep's directory."""

from pathlib import Path

MANIFEST_FILE = "manifest.json"
BATCH_DIRECTORY = "batches"
LOCK_FILE = ".lock"
OUTPUT_FILES = ("summary.csv", "replicates.csv", "report.html", "metrics.png")


def is_sweep_directory(directory: Path) -> bool:
    """Tell whether a sweep has written here. A user's own file may be named manifest.json."""
    return (directory / MANIFEST_FILE).is_file() and (directory / BATCH_DIRECTORY).is_dir()
