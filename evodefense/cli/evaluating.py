"""`eval`."""

from argparse import Namespace
from dataclasses import fields
from typing import Any

from evodefense.cli.shared import emit, given, say, settings_from
from evodefense.evaluation import experiments, plan
from evodefense.evaluation.report import table


def evaluate(args: Namespace) -> int:
    settings = settings_from(args)
    chosen = given(args, [field.name for field in fields(plan.Plan)])
    if args.filter_model:
        chosen.setdefault("defenses", plan.DEFENSES)
    suites: dict[str | None, Any] = {"smoke": plan.smoke, "paper": plan.paper, None: plan.Plan}
    results = experiments.evaluate(suites[args.suite](settings=settings, **chosen), args.out)

    lines, figures = [], {}
    for name, rows in results["experiments"].items():
        figures[name] = {
            label: {k: v for k, v in row.items() if k != "cases"} for label, row in rows.items()
        }
        cells = table(rows)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines += [name, *("  ".join(map(str.ljust, line, widths)) for line in cells), ""]
    emit(
        args,
        figures,
        "\n".join(
            [*lines, f"Judge: {results['models']['judge']}. Report: {args.out / 'report.html'}"]
        ),
    )
    failures = [] if args.fail_above is None else experiments.breaches(results, args.fail_above)
    for failure in failures:
        say(f"Gate failed. {failure}.")
    return int(bool(failures))
