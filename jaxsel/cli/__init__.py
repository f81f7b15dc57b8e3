"""The ``jaxsel`` command. Modules here import JAX and pandas only once a command runs."""

import gc
import os
import signal
import sys
import warnings
from typing import Any

import typer

from jaxsel.cli import process
from jaxsel.cli.analysis import compare, credible_sets, predict, rates, sensitivity
from jaxsel.cli.devices import devices
from jaxsel.cli.differential import differential
from jaxsel.cli.enrich import enrich
from jaxsel.cli.gee import pgee, pgs
from jaxsel.cli.jax_setup import discard_damaged_cache_entries
from jaxsel.cli.lmm import demo, lmm
from jaxsel.cli.network import graph, network_gls
from jaxsel.cli.paired import paired, sparse_group_lasso
from jaxsel.cli.pivot import add_pivot_option
from jaxsel.cli.power import power
from jaxsel.cli.screen import screen
from jaxsel.cli.sweep import sweep
from jaxsel.errors import InputError, is_out_of_memory

app = typer.Typer(
    help="Variable selection in omics with correlated data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
FITTING_COMMANDS = (
    differential,
    lmm,
    paired,
    sparse_group_lasso,
    screen,
    pgee,
    pgs,
    graph,
    network_gls,
)
for command in (
    *FITTING_COMMANDS,
    credible_sets,
    predict,
    rates,
    compare,
    sensitivity,
    enrich,
    power,
    sweep,
    devices,
    demo,
):
    app.command()(add_pivot_option(command))


def main() -> None:
    """Run the command line, with one line for each error or warning."""
    warnings.showwarning = _show_warning
    # Importing and tracing allocate millions of long-lived objects. Scanning them for
    # reference cycles, at allocation and at exit, would take over a second of a short command.
    gc.set_threshold(200_000)
    # Python's handler would wait for the compiler or a long kernel. Every file is written
    # atomically, so Ctrl-C can end the process at once.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:
        process.install_exit_handlers()
    process.set_output_encoding()
    process.limit_native_threads()
    # Given no arguments on Windows, Typer expands globs against files, but ours match columns.
    # Windows shells leave `~` to the program.
    arguments = sys.argv[1:]
    if sys.platform == "win32":
        arguments = list(map(os.path.expanduser, arguments))
    try:
        app(args=arguments, prog_name="jaxsel")
    except Exception as error:
        if os.environ.get("JAXSEL_TRACEBACK"):
            raise
        print(f"Error: {_describe_error(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError | OSError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Use fewer markers, chains or draws, or a larger machine."
    first_line = str(error).partition("\n")[0]
    return (
        f"jaxsel failed unexpectedly ({type(error).__name__}: {first_line}). To report it, run the "
        "command again with JAXSEL_TRACEBACK=1."
    )


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    if not discard_damaged_cache_entries(str(message)):
        print(f"Warning: {message}", file=sys.stderr)
