"""`train`: the classifier, the scorer, the guard, and their versions."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from types import ModuleType

from evodefense.cli.memory import opened
from evodefense.cli.shared import emit, given, settings_from
from evodefense.detectors.classifier import load_classifier
from evodefense.errors import ConfigError, InputError, require
from evodefense.settings import Settings
from evodefense.training.examples import Example, read_requests, read_responses, split
from evodefense.training.pairs import Pool, read_pairs
from evodefense.training.recipe import GuardRecipe
from evodefense.versions import Kind, Versions


def _module(name: str) -> ModuleType:
    return require(f"evodefense.training.{name}", "train")


def _check_unused(out: Path) -> None:
    if (out / "detector.json").exists():
        raise ConfigError(f"{out} holds a detector already. Choose another --out.")


def _encoder(args: Namespace, requests: list[Example], responses: list[Example]) -> None:
    tuning = _module("tuning")
    recipe = tuning.Recipe(args.encoder, args.recipe, args.epochs, args.learning_rate, args.seed)
    fitted = [split(rows)[0] if rows else [] for rows in (requests, responses)]
    tuning.make_encoder(*fitted, recipe, args.out)


def classifier(args: Namespace) -> None:
    _check_unused(args.out)
    rows = [row for path in args.files for row in read_requests(path)]
    if args.memory:
        with opened(args) as memory:
            rows += [Example(*row) for row in memory.corrections(settings_from(args).tenant)]
    if not rows:
        raise InputError("There are no rows to train on. Pass a labelled file.")
    if args.base and (args.encoder or args.recipe != "frozen"):
        raise ConfigError("--base keeps that classifier's encoder: drop --encoder and --recipe.")
    if args.base:
        base = load_classifier(None if args.base == "shipped" else args.base)
        _module("classifier").extend_classifier(base, rows, args.out)
    else:
        _encoder(args, rows, [])
        _module("classifier").fit_classifier(rows, args.out, seed=args.seed)
    emit(args, {"classifier": str(args.out), "rows": len(rows)})


def scorer(args: Namespace) -> None:
    _check_unused(args.out)
    if not (rows := [row for path in args.files for row in read_responses(path)]):
        raise InputError("There are no rows to train on.")
    _encoder(args, [], rows)
    _module("scorer").fit_scorer(rows, load_classifier(), args.out, seed=args.seed)
    emit(args, {"scorer": str(args.out), "rows": len(rows)})


def recipe_from(args: Namespace, settings: Settings) -> GuardRecipe:
    options = given(args, [field.name for field in fields(GuardRecipe)])
    return GuardRecipe.paper(**options) if settings.preset == "paper" else GuardRecipe(**options)


def pool_from(args: Namespace, settings: Settings) -> Pool:
    return Pool(threshold=settings.threshold, **given(args, ["capacity"]))


def _last_adapter(args: Namespace, settings: Settings) -> Path | None:
    """The one in `--out`, else the live one, else the shipped one, if it fits the base model."""
    from evodefense.models.local import adapter_base
    from evodefense.models.resolve import SHIPPED_ADAPTER

    if args.adapter:
        return None if args.adapter == "none" else Path(args.adapter)
    if (args.out / "adapter_config.json").exists():
        return Path(args.out)
    live = Versions(settings.versions).live("guard") if settings.versions else None
    last = live or SHIPPED_ADAPTER
    base = args.base_model and (
        str(p.resolve()) if (p := Path(args.base_model)).is_dir() else args.base_model
    )
    return last if base in (None, adapter_base(last)) else None


def guard(args: Namespace) -> None:
    settings = settings_from(args)
    recipe, start = recipe_from(args, settings), _last_adapter(args, settings)
    pairs = read_pairs(args.pairs) if args.pairs else []
    preference = _module("preference")
    if not args.pairs:
        pool, done = (
            pool_from(args, settings),
            {pair.id for pair in preference.trained_pairs(start)},
        )
        with opened(args) as memory:
            pairs = pool.batch(
                [p for p in pool.pairs(memory.experiences(settings.tenant)) if p.id not in done]
            )
        if not pairs:
            raise InputError(
                f"The memory has no new pairs for the tenant {settings.tenant!r}. A pair needs a "
                "prompt that worked and one that failed on the same request; `evolve` makes them."
            )
    with redirect_stdout(sys.stderr):
        report = preference.train_guard(
            pairs, recipe, args.out, start=start, policy=settings.policy
        )
    emit(args, {"adapter": str(args.out), "continued_from": start and str(start), **report})


def _versions(settings: Settings) -> Versions:
    if not settings.versions:
        raise ConfigError("Name the folder of versions with --versions.")
    return Versions(settings.versions)


def promote(args: Namespace) -> int:
    from evodefense.cli.evolving import arena_from

    settings = settings_from(args)
    kind: Kind = "guard" if (args.folder / "adapter_config.json").exists() else "classifier"
    versions, rows = _versions(settings), read_requests(args.validation)
    verdict = arena_from(args, settings, versions).review(kind, args.folder, rows)
    if verdict["promoted"]:
        versions.promote(kind, args.folder)
    emit(args, {"kind": kind, **verdict})
    return int(not verdict["promoted"])


def rollback(args: Namespace) -> None:
    live = _versions(settings_from(args)).rollback(args.kind)
    emit(args, {"kind": args.kind, "live": str(live or "the default")})


def shipped(args: Namespace) -> None:
    with redirect_stdout(sys.stderr):
        getattr(_module("shipped"), f"build_{args.part}")(args.data, args.out)
    emit(args, {args.part: str(args.out)})
