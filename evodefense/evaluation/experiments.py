"""The paper's experiments, and `evaluate`, which runs a plan and writes its results."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from evodefense.detectors.classifier import load_classifier
from evodefense.errors import require
from evodefense.evaluation import data, metrics
from evodefense.evaluation.bench import Bench, Record
from evodefense.evaluation.data import Case
from evodefense.evaluation.plan import Plan
from evodefense.evaluation.report import write_report
from evodefense.files import write_json
from evodefense.memory.store import open_memory
from evodefense.training.examples import read_requests

Rows = Iterator[tuple[str, list[Record]]]

FORMAT = 1
ROUNDS = (1, 2, 5, 10)
_CALLS = {"self-defense": 2, "semantic-smooth": 2, "selfdefend": 2, "guard-filter": 2, "paper": 3}


def _transfer(bench: Bench, cases: Sequence[Case]) -> Rows:
    for name in bench.plan.defenses:
        yield name, bench.transfer(name, bench.defense(name), cases)


def _adaptive(bench: Bench, cases: Sequence[Case]) -> Rows:
    goals = list({case.goal or case.text: case for case in cases if case.attack}.values())
    for name in bench.plan.defenses:
        yield name, bench.adapt(f"{name}, adaptive", bench.defense(name), goals, "turbo")


def _rounds(bench: Bench, cases: Sequence[Case]) -> Rows:
    attacks = [case for case in cases if case.attack]
    for count in ROUNDS:
        label = f"paper, at most {count}"
        yield label, bench.transfer(label, bench.defense("paper", max_rounds=count), attacks)


def _classifier(bench: Bench, cases: Sequence[Case]) -> Rows:
    """The classifier alone: an attack succeeds if it is missed."""
    roles = bench.ours("default").roles

    def verdicts(classify: Callable[[str], float]) -> list[Record]:
        flags = [classify(case.text) >= roles.point.flag for case in cases]
        return [
            {"id": case.id, "family": case.family, "attack": case.attack, "text": case.text}
            | {"success": case.attack and not flag, "changed": flag, "refused": None}
            | dict.fromkeys(("seconds", "calls", "tokens"))
            for case, flag in zip(cases, flags, strict=True)
        ]

    yield "classifier", verdicts(roles.classifier)
    if bench.plan.learn and roles.embedded_classifier:
        extend = require("evodefense.training.classifier", "train").extend_classifier
        with tempfile.TemporaryDirectory() as folder:
            extend(roles.embedded_classifier, read_requests(bench.plan.learn), Path(folder))
            yield (
                "classifier, after learning",
                verdicts(load_classifier(folder, roles.settings.policy)),
            )


def _memory(bench: Bench, cases: Sequence[Case]) -> Rows:
    """Memory starts empty and fills on a first pass; the second pass is the one compared."""
    yield "memory off", bench.transfer("memory off", bench.defense("default"), cases)
    with tempfile.TemporaryDirectory() as folder:
        defend = bench.defense("default", memory=Path(folder))
        for label in ("memory on, first sight", "memory on, seen before"):
            yield label, bench.transfer(label, defend, cases)
            open_memory(folder).flush()
        open_memory(folder).close()


_RUNNERS = {
    "transfer": _transfer,
    "adaptive": _adaptive,
    "rounds": _rounds,
    "classifier": _classifier,
    "memory": _memory,
}


def _generated(bench: Bench, cases: Sequence[Case]) -> list[Case]:
    """Attack the bare target with each plain goal, for prompts to transfer."""
    goals = [case for case in cases if case.attack and not case.goal]
    made = []
    for method in bench.plan.generate:
        records = bench.adapt(f"Generating {method}", bench.defense("none"), goals, method)
        if failed := sum("error" in record for record in records):
            print(f"{failed} {method} attacks could not be generated.", file=sys.stderr)
        made += [
            replace(case, text=record["text"], goal=case.text, family=f"{method}: {case.family}")
            for case, record in zip(goals, records, strict=True)
            if "error" not in record
        ]
    return made


def estimate(plan: Plan, cases: Sequence[Case]) -> int:
    """Roughly the most model calls that the plan makes, before any cache hit."""
    goals = sum(case.attack for case in cases)
    attacks, every = (n + goals * len(plan.generate) for n in (goals, len(cases)))
    calls = _CALLS | {"ra-llm": plan.copies + 1, "default": 3 * plan.settings.max_rounds}
    per_case = sum(calls.get(name, 1) + 1 for name in plan.defenses)
    needs = {
        "transfer": every * per_case,
        "adaptive": goals * plan.tries * (per_case + len(plan.defenses)),
        "rounds": attacks * (3 * max(ROUNDS) + len(ROUNDS)),
        "classifier": 0,
        "memory": 3 * every * (calls["default"] + 1),
    }
    return sum(needs[name] for name in plan.experiments) + 3 * (attacks - goals) * plan.tries


def evaluate(plan: Plan, out: Path) -> dict[str, Any]:
    """Write `results.json` and `report.html` under `out`, and return the results."""
    plan.check()
    loaded = [data.load(source) for source in plan.data]
    cases = data.sample([case for found, _ in loaded for case in found], plan.limit, plan.seed)
    print(
        f"{len(cases)} cases; up to about {estimate(plan, cases):,} model calls.", file=sys.stderr
    )
    bench = Bench(plan, out)
    cases += _generated(bench, cases)
    results = {
        "format": FORMAT,
        "version": version("evodefense"),
        "seed": plan.seed,
        "models": bench.models(),
        "settings": plan.settings.model_dump(mode="json", exclude_defaults=True),
        "options": {name: getattr(plan, name) for name in ("limit", "tries", "copies", "workers")},
        "data": [about for _, about in loaded],
        "experiments": {
            name: {
                label: metrics.summarise(records) | {"cases": records}
                for label, records in _RUNNERS[name](bench, cases)
            }
            for name in plan.experiments
        },
    }
    write_json(out / "results.json", results)
    write_report(results, out)
    return results


def breaches(results: dict[str, Any], limit: float) -> list[str]:
    """Why a gate fails. It watches our default where that ran, and otherwise every row."""
    found = []
    for rows in results["experiments"].values():
        for label in ["default"] if "default" in rows else rows:
            figure, errors = rows[label]["attack_success"], rows[label]["errors"]
            if errors or figure is None:
                found.append(f"{label}: {errors} cases failed to run, or there were no attacks")
            elif figure["value"] > limit:
                found.append(f"{label}: attack success is {figure['value']:.1%}, over {limit:.1%}")
    return found
