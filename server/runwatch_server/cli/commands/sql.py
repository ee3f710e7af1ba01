"""`runwatch sql`."""

import sys
from typing import Annotated, Literal

import typer

from runwatch_server.cli.client import Api
from runwatch_server.cli.terminal import print_csv, print_json, print_table


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT over the views, or - for standard input.")],
    format: Annotated[Literal["table", "json", "csv"], typer.Option(help="json is one object a line.")] = "table",
) -> None:
    """Run a read-only query.

    Example: runwatch sql "SELECT agent, status, failed_step, cost_usd FROM runs ORDER BY started_at DESC LIMIT 10"
    """
    if query == "-":
        query = sys.stdin.buffer.read().decode(errors="surrogateescape")
    if format == "json":
        print_json(Api().sql_lines(query))
    elif format == "csv":
        print_csv(*Api().sql(query))
    else:
        print_table(*Api().sql(query))
