"""`cake explain`."""

from typing import Annotated

import typer

from cake.cli.options import Json
from cake.cli.output import Result, table


def run(
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="Such as E301. Default: list them all.")] = None,
    as_json: Json = False,
) -> Result:
    """Explain a diagnostic, with a wrong and a right example."""
    from cake.explain import explain, explanations

    if code is not None:
        found = explain(code)
        return Result(found.to_json(), str(found))
    rows = [each.summary() for each in explanations().values()]
    text = table(list(rows[0]), [list(row.values()) for row in rows], left=4)
    return Result({"codes": [row["code"] for row in rows], "catalogue": rows}, text)
