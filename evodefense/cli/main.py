"""The entry point."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from evodefense.cli.arguments import parser
from evodefense.errors import EvoDefenseError


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    module, _, function = args.run.partition(".")
    try:
        return int(
            getattr(importlib.import_module(f"evodefense.cli.{module}"), function)(args) or 0
        )
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (EvoDefenseError, OSError) as error:
        print(f"evodefense: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
