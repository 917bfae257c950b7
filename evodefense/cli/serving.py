"""`serve`."""

import os
from argparse import Namespace

from evodefense.cli.shared import given, say, settings_from
from evodefense.errors import ConfigError, require


def serve(args: Namespace) -> None:
    access = require("evodefense.proxy.access", "serve")
    keys = access.read_keys(args.keys) if args.keys else {}
    if not keys and not access.is_loopback(args.host):
        raise ConfigError(f"Serving on {args.host} needs API keys. Pass --keys FILE.")
    app = require("evodefense.proxy.app", "serve").create_app(
        args.upstream,
        settings=settings_from(args),
        keys=keys,
        admin_key=os.environ.get("EVODEFENSE_ADMIN_KEY"),
        **given(args, ["max_body_bytes", "max_concurrency"]),
    )
    say(f"Serving on http://{args.host}:{args.port}/v1")
    uvicorn = require("uvicorn", "serve")
    uvicorn.run(app, host=args.host, port=args.port, log_level="warning", server_header=False)
