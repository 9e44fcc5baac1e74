"""`./run real` and `./run guest`."""

import sys

import typer

from labs.guest import cli as guest
from labs.real import cli as real
from slipway_operator.core.errors import BadInput

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False)
real.register(app)
guest.register(app)
try:
    app(prog_name="./run")
except BadInput as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)
