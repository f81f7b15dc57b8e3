"""Output files are replaced together or not at all, by one writer, with their permissions."""

import csv
import errno
import io
import itertools
import os
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel import locking, output_files
from jaxsel.files import write_atomically, write_csv
from jaxsel.output_files import OutputFiles

NAMES = ("a.csv", "b.csv", "c.csv")
OLD_FILES = {"a.csv": "old", "b.csv": "old", "notes.txt": "the user's"}
NEW_FILES = OLD_FILES | dict.fromkeys(NAMES, "new")


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "out").mkdir()
    for name, text in OLD_FILES.items():
        (path / name).write_text(text)
    return path


def read_files(directory):
    return {x.name: x.read_text() if x.is_file() else None for x in directory.iterdir()}


def write_new_files(directory, overwrite=True, before_commit=lambda: None):
    with OutputFiles(directory, NAMES, overwrite).stage() as staging_directory:
        for name in NAMES:
            (staging_directory / name).write_text("new")
        before_commit()


def test_a_failure_at_any_rename_keeps_the_old_files(directory, monkeypatch):
    replace = Path.replace
    for failing_index in itertools.count():
        calls = itertools.count()

        def replace_or_fail(source, target, calls=calls, failing_index=failing_index):
            if next(calls) == failing_index:
                raise PermissionError(errno.EACCES, "The file is open in a spreadsheet")
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", replace_or_fail)
        try:
            write_new_files(directory)
            break
        except PermissionError:
            assert read_files(directory) == OLD_FILES
    assert failing_index > len(NAMES)
    assert read_files(directory) == NEW_FILES


def test_a_kill_at_any_rename_mixes_nothing_and_is_rolled_back(directory, tmp_path, monkeypatch):
    replace, snapshots = Path.replace, []

    def replace_and_snapshot(source, target):
        replace(source, target)
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_snapshot)
        write_new_files(directory)
    assert len(snapshots) > len(NAMES)
    for snapshot in snapshots:
        assert len({text for name, text in read_files(snapshot).items() if name in NAMES}) <= 1
        with pytest.raises(jaxsel.InputError, match="already exists"):
            OutputFiles(snapshot, NAMES, overwrite=False).check()
        assert read_files(snapshot) == OLD_FILES


def test_files_that_appeared_after_the_check_are_not_overwritten(directory):
    with pytest.raises(jaxsel.InputError, match="already exists"):
        write_new_files(directory, overwrite=False)
    assert read_files(directory) == OLD_FILES


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK, 524], ids=str)
def flock_error(request, monkeypatch):
    def fail(descriptor, operation):
        raise OSError(request.param, "flock is unavailable")

    if request.param:
        monkeypatch.setattr("fcntl.flock", fail)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(output_files, "LOCK_TIMEOUT_SECONDS", 0)


def test_a_second_writer_is_refused_with_or_without_flock(directory, flock_error):
    def start_second_writer():
        with pytest.raises(jaxsel.InputError, match=r"Another command is writing.*\.lock"):
            write_new_files(directory)

    write_new_files(directory, before_commit=start_second_writer)
    assert read_files(directory) == NEW_FILES


@pytest.mark.parametrize("flock_error", [errno.ENOSYS], indirect=True)
def test_a_lease_that_is_no_longer_renewed_expires(directory, tmp_path, flock_error):
    write_new_files(directory, before_commit=lambda: shutil.copytree(directory, tmp_path / "copy"))
    assert (tmp_path / "copy/.jaxsel.lock.lease").exists()
    write_new_files(tmp_path / "copy")
    assert read_files(tmp_path / "copy") == NEW_FILES


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_replaced_files_keep_their_modes(directory):
    (directory / "a.csv").chmod(0o600)
    (directory / "b.csv").chmod(0o464)
    write_new_files(directory)
    default_mode = get_mode(directory / "notes.txt")
    assert [get_mode(directory / name) for name in NAMES] == [0o600, 0o464, default_mode]


def test_a_single_file_keeps_its_mode_and_its_symbolic_link(directory):
    (directory / "a.csv").chmod(0o640)
    (link := directory / "link").symlink_to("a.csv")
    with write_atomically(link) as temporary_path:
        assert get_mode(temporary_path) == 0o600
        temporary_path.write_text("new")
    assert link.is_symlink() and (directory / "a.csv").read_text() == "new"
    assert get_mode(link) == 0o640


def test_an_input_is_recognized_under_any_path(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(directory)
    (tmp_path / "symbolic").symlink_to(directory / "a.csv")
    os.link(directory / "b.csv", tmp_path / "hard")
    for path in ("a.csv", "../out/b.csv", "../symbolic", "../hard", "c.csv", "a.csv::header=3"):
        with pytest.raises(jaxsel.InputError, match="also an input"):
            OutputFiles(directory, NAMES, True, [None, "notes.txt", path]).check()
    OutputFiles(directory, NAMES, True, [None, "notes.txt"]).check()


def test_no_cell_is_a_formula_under_any_separator(tmp_path):
    rng, alphabet = np.random.default_rng(0), list('=+-@;,|\t\r\n" a')
    texts = ["".join(rng.choice(alphabet, 4)) + "x" for _ in range(3000)]
    table = pd.DataFrame({"a;=b": texts, "number": 1.5, "=c": pd.Categorical(texts)})
    write_csv(table, tmp_path / "a.csv")
    content = (tmp_path / "a.csv").read_bytes().decode()
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(content, newline=""), delimiter=separator)
        assert not [x for row in rows for x in row if x.lstrip().startswith(tuple("=+-@"))]
    restored = pd.read_csv(tmp_path / "a.csv").iloc[:, 0]
    assert [text.replace("'", "") for text in restored] == [re.sub("\r\n?", "\n", x) for x in texts]


def test_numbers_and_ordinary_names_are_written_unchanged(tmp_path):
    table = pd.DataFrame({"term": ["miR-21", "Na+; K+", "a, -b", "dose = 1"], "estimate": -1.5})
    write_csv(table, tmp_path / "a.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv"), table)
