"""What several commands do alike."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from evodefense.errors import ConfigError
from evodefense.settings import Settings

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def given(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named options that were passed."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def settings_from(args: Namespace) -> Settings:
    options = given(args, Settings.model_fields)
    if "policy" in options:
        options["policy"] = {"text": options["policy"]}
    try:
        return Settings(**options)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise ConfigError(f"Bad setting. {'; '.join(faults)}.") from None


def plain(text: str) -> str:
    """Text that a terminal will show, and not act on."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def emit(args: Namespace, record: dict[str, Any], text: str | None = None) -> None:
    if text is None:
        text = "\n".join(f"{key}: {value}" for key, value in record.items())
    print(json.dumps(record) if args.json else plain(text))


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
