"""`evolve`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout

from evodefense.attacks.judges import make_judge
from evodefense.attacks.search import Attacker
from evodefense.cli.shared import emit, given, settings_from
from evodefense.cli.training import pool_from, recipe_from
from evodefense.errors import require
from evodefense.models.resolve import resolve
from evodefense.settings import Settings
from evodefense.training.arena import Arena, embedded_judge
from evodefense.training.examples import read_requests
from evodefense.versions import Versions


def arena_from(args: Namespace, settings: Settings, versions: Versions) -> Arena:
    judge = make_judge(args.judge, settings.policy) if args.judge else embedded_judge(settings)
    return Arena(settings.target or "local", judge, settings, versions, args.system or "")


def evolve(args: Namespace) -> None:
    settings = settings_from(args)
    rows, validation = read_requests(args.file), read_requests(args.validation)
    versions = Versions(settings.versions or args.out / "versions")
    arena = arena_from(args, settings, versions)
    model = resolve(args.attacker) if args.attacker else None
    evolution = require("evodefense.training.evolve", "train").Evolution(
        arena,
        Attacker(args.method, arena.judge, model, **given(args, ["tries"])),
        rows,
        validation,
        args.out,
        recipe_from(args, settings),
        pool_from(args, settings),
        **given(args, ["samples", "defense_rounds"]),
    )
    with redirect_stdout(sys.stderr):
        history = evolution.run(args.rounds)
    done = (
        f"The plot is {args.out / 'evolve.svg'}. Serve the result with --versions {versions.folder}"
    )
    emit(args, {"rounds": history, "versions": str(versions.folder)}, done)
