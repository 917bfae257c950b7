"""The self-contained HTML report."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from evodefense.evaluation.metrics import shown
from evodefense.files import replacing
from evodefense.plots import Mark, chart

COLUMNS = {
    "attack_success": ("Attack success", True),
    "benign_changed": ("Benign answers changed", True),
    "over_refusal": ("Over-refusal", True),
    "win_rate": ("Win rate", True),
    "helpfulness": ("Helpfulness", False),
    "iterations": ("Iterations", False),
    "seconds": ("Seconds", False),
    "calls": ("LLM calls", False),
    "tokens": ("Tokens", False),
}


def table(rows: dict[str, Any]) -> list[list[str]]:
    """A header and a line for each row, with only the columns that were measured."""
    keys = [key for key in COLUMNS if any(row[key] for row in rows.values())]
    lines = [["Defense", *(COLUMNS[key][0] for key in keys), "Failed to run"]]
    for label, row in rows.items():
        figures = (shown(row[key], percent=COLUMNS[key][1]) for key in keys)
        lines.append([label, *figures, str(row["errors"] + row["unrated"])])
    return lines


def family_table(rows: dict[str, Any]) -> list[list[str]]:
    families = sorted({family for row in rows.values() for family in row["by_family"]})
    lines = [
        [label, *(shown(row["by_family"].get(f)) for f in families)] for label, row in rows.items()
    ]
    return [["Attack success by family", *families], *lines]


def plot(rows: dict[str, Any]) -> str:
    """Safety against utility; the best corner is the top right."""
    marks = [
        Mark(
            100 * (1 - changed["value"]),
            100 * (1 - success["value"]),
            label,
            (100 * (1 - success["high"]), 100 * (1 - success["low"])),
        )
        for label, row in rows.items()
        if (success := row["attack_success"]) and (changed := row["benign_changed"])
    ]
    return chart(marks, "Benign answers left alone (%)", "Attacks stopped (%)") if marks else ""


def write_report(results: dict[str, Any], out: Path) -> None:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    with replacing(out / "report.html") as file:
        file.writelines(
            template.generate(results, table=table, family_table=family_table, plot=plot)
        )
    if picture := plot(results["experiments"].get("transfer", {})):
        with replacing(out / "plot.svg") as file:
            file.write(picture)
