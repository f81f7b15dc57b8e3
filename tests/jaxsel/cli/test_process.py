"""The command in containers and on Windows, and with a damaged compilation cache."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from jaxsel.cli import process

# The key derivation stands for a compilation: one long native call that releases the GIL.
BLOCKING_COMMAND = """
import hashlib
from jaxsel.cli import app, main

@app.command()
def block():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)

main()
"""
MOCK_PID_1 = "import os, jaxsel.cli; os.getpid = lambda: 1"
NEW_PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]


def run_python(code, *arguments, directory=None, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, timeout=120)


def get_exit_code_after_signal(number, setup="", launcher=()):
    command = [*launcher, sys.executable, "-c", setup + BLOCKING_COMMAND, "block"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline()
        (target,) = child.children() if launcher else [child]
        try:
            with pytest.raises(psutil.TimeoutExpired):
                child.wait(timeout=0.1)
            target.send_signal(number)
            return child.wait(timeout=30)
        finally:
            with suppress(psutil.NoSuchProcess):
                target.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", process.TERMINATION_SIGNALS)
class TestTermination:
    def test_a_signal_ends_a_native_call(self, number):
        assert get_exit_code_after_signal(number) == -number

    def test_a_signal_ends_a_native_call_with_a_mock_pid_of_1(self, number):
        assert get_exit_code_after_signal(number, setup=MOCK_PID_1) == 128 + number

    def test_a_signal_ends_pid_1(self, number):
        probe = [*NEW_PID_NAMESPACE, "true"]
        if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("needs PID namespaces")
        assert get_exit_code_after_signal(number, launcher=NEW_PID_NAMESPACE) == 128 + number


def test_windows_arguments_keep_globs_and_output_is_utf_8(tmp_path):
    code = """
import os, sys, types, jaxsel.cli, typer.core
from jaxsel.cli import app, main

@app.command()
def echo(words: list[str]):
    print(*words)

typer.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
jaxsel.cli.sys = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
main()
"""
    (tmp_path / "visits.csv").touch()
    variables = {"PYTHONIOENCODING": "cp1252", "HOME": "home", "USERPROFILE": "home"}
    result = run_python(code, "echo", "v*", "IFN-γ", "~/a", directory=tmp_path, **variables)
    assert result.stdout.decode("utf-8").split() == ["v*", "IFN-γ", "home/a"], result.stderr


def test_native_thread_pools_follow_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1"})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(process, "count_cores", lambda: 3)
    process.limit_native_threads()
    assert os.environ == {"OMP_NUM_THREADS": "1", "PJRT_NPROC": "3"}


def test_a_truncated_cache_entry_is_replaced_silently(tmp_path):
    code = """
import pathlib, jax
from jaxsel.cli import app, main
from jaxsel.cli.jax_setup import set_up_jax

def double(x):
    return 2 * x

@app.command()
def truncate():
    set_up_jax("cpu")
    # The second truncation gives the same warning, which Python shows only once by default.
    for _ in range(3):
        jax.clear_caches()
        assert jax.jit(double)(2) == 4
        (entry,) = pathlib.Path("jaxsel").glob("jit_double-*")
        print(entry.stat().st_size > 10)
        entry.write_bytes(entry.read_bytes()[:10])

main()
"""
    variables = {"JAX_COMPILATION_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}
    result = run_python(code, "truncate", directory=tmp_path, **variables)
    assert (result.stdout.split(), result.stderr) == ([b"True"] * 3, b"")
