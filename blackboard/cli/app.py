"""The command's options and subcommands.

Every subcommand's module is loaded at start-up, so each imports what is heavy inside its function.
"""

from typing import Annotated

import typer

from blackboard.cli.demo.command import demo
from blackboard.cli.failures import reported_plainly
from blackboard.cli.terminal import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # Rich's tracebacks can show locals, such as a database password, and its help is slow to load.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"blackboard {version('aioblackboard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run and inspect boards: shared logs that independent agents read and write."""


def main() -> None:
    """Run the command given in `sys.argv`, and exit."""
    with reported_plainly():
        app(prog_name="blackboard")
