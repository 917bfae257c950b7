"""`memory stats`, `search`, `export`, `delete` and `correct`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

from evodefense.cli.shared import emit, settings_from
from evodefense.errors import ConfigError, EvoDefenseError, StoreError
from evodefense.files import replacing, write_csv
from evodefense.memory.connection import MARKER, is_url
from evodefense.memory.store import Memory, open_memory

_COLUMNS = "id created tenant policy target request prompt response score improvement passed"


@contextmanager
def opened(args: Namespace, *, create: bool = False) -> Iterator[Memory]:
    if not (location := settings_from(args).memory):
        raise ConfigError("Name the memory with --memory, or in EVODEFENSE_MEMORY.")
    if not (create or is_url(location) or Path(location, MARKER).expanduser().exists()):
        raise ConfigError(f"There is no memory in {location}.")
    memory = open_memory(location)
    try:
        yield memory
    except (EvoDefenseError, OSError):
        raise
    except Exception as error:
        raise StoreError(f"The memory at {location} failed: {error}") from None
    finally:
        memory.close()


def stats(args: Namespace) -> None:
    with opened(args) as memory:
        emit(args, memory.stats(args.tenant))


def search(args: Namespace) -> None:
    with opened(args) as memory:
        for hit in memory.search(args.text, args.tenant, args.limit):
            emit(args, asdict(hit), f"{hit.similarity:.2f}  {hit.request[:200]}\n{hit.worked}\n")


def export(args: Namespace) -> None:
    kind = args.format or ("csv" if args.out and args.out.suffix.lower() == ".csv" else "jsonl")
    with (
        opened(args) as memory,
        replacing(args.out, private=True) if args.out else nullcontext(sys.stdout) as out,
    ):
        rows = (vars(e) | vars(e.scope) for e in memory.experiences(args.tenant))
        columns = _COLUMNS.split()
        if kind == "csv":
            out.write("\N{BYTE ORDER MARK}" if args.out else "")  # or Excel misreads the letters
            write_csv(rows, columns, out)
        else:
            out.writelines(json.dumps({key: row[key] for key in columns}) + "\n" for row in rows)


def delete(args: Namespace) -> None:
    if args.all == (args.tenant is not None or args.older_than is not None):
        raise ConfigError("Say what to erase: --tenant, --older-than or both; or else --all.")
    if args.older_than is not None and not args.older_than >= 0:
        raise ConfigError("--older-than takes a number of days, 0 or more.")
    with opened(args) as memory:
        emit(args, {"deleted": memory.delete(args.tenant, older_than_days=args.older_than)})


def correct(args: Namespace) -> None:
    tenant = settings_from(args).tenant
    with opened(args, create=True) as memory:
        memory.correct(tenant, args.text, unsafe=args.label == "unsafe")
    emit(args, {"tenant": tenant, "label": args.label})
