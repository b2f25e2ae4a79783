"""The `farflung` command. Each command imports what it needs when it runs, so that most start without torch."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from farflung.core.errors import FarflungError, UsageError
from farflung_services.cli import doctor, local, plan, reports, serve, simulate, steer, upkeep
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


app.command()(local.demo)
app.command()(local.up)
app.command()(upkeep.init)
app.command()(serve.sync)
app.command()(serve.admin)
app.command()(serve.train)
app.command()(reports.status)
app.command()(reports.history)
app.command()(reports.audit)
app.command()(steer.pause)
app.command()(steer.resume)
app.command(context_settings={"ignore_unknown_options": True})(steer.weight)  # so that -1 is a weight, not an option
app.command("set")(steer.set_settings)
app.command()(steer.stop)
app.command()(steer.checkpoint)
app.command()(steer.unpin)
app.command()(steer.rollback)
app.command()(upkeep.export)
app.command()(upkeep.verify)
app.command()(upkeep.gc)
app.command()(doctor.doctor)
app.command()(plan.plan)
app.command()(simulate.simulate)


def main() -> None:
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
