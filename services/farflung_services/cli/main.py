"""The `farflung` command. Each command imports what it needs when it runs, so that most start without torch."""

import io
import os
import shutil
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from farflung.schema.errors import FarflungError, UsageError
from farflung_services.cli import (
    actions,
    checkpoints,
    cost,
    delete,
    doctor,
    fleet,
    local,
    past,
    plan,
    reports,
    run,
    runs,
    serve,
    simulate,
    storage,
    track,
)
from farflung_services.cli.output import report_failure, say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"farflung {version('farflung')}")
        raise typer.Exit


@app.callback()
def _farflung(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Train one PyTorch model across datacenters. Start with `farflung demo`."""


app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(local.demo)
app.command()(local.up)
app.command()(fleet.launch)
app.command()(fleet.fleet)
app.command()(fleet.logs)
app.command()(fleet.down)
app.command()(storage.init)
app.command()(serve.sync)
app.command()(serve.admin)
app.command()(serve.train)
app.command()(serve.evaluate)
app.command()(reports.status)
app.command()(reports.history)
app.command()(reports.audit)
app.command()(past.metrics)
app.command()(past.events)
app.command()(track.track)
app.command()(actions.pause)
app.command()(actions.resume)
app.command(context_settings={"ignore_unknown_options": True})(actions.weight)  # so that -1 is a weight, not an option
app.command("set")(actions.set_settings)
app.command()(actions.stop)
app.command()(actions.checkpoint)
app.command()(actions.unpin)
app.command()(actions.rollback)
app.command()(checkpoints.checkpoints)
app.command()(checkpoints.fork)
app.command()(runs.runs)
app.command()(delete.delete)
app.command()(cost.cost)
app.command()(storage.export)
app.command()(storage.verify)
app.command()(storage.gc)
app.command()(doctor.doctor)
app.command()(plan.plan)
app.command()(simulate.simulate)


def main() -> None:
    # Process 1 gets no signal that it has no handler for, so a SIGTERM during start-up would be lost.
    if os.getpid() == 1 and (init := shutil.which("tini")):
        os.execv(init, [init, "--", sys.executable, *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a character of the user's own text
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        try:
            app(prog_name="farflung")
        finally:
            sys.stdout.flush()
    except FarflungError as error:
        report_failure(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        sys.exit(1)
