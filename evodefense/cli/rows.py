"""`classify`, `score` and `rewrite`: a result for each row of a file, in order."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from evodefense.cli.shared import emit, settings_from
from evodefense.detectors.classifier import POINTS, Classifier, load_classifier
from evodefense.errors import InputError, ModelError, TooLargeError
from evodefense.files import Row, read_rows
from evodefense.onnx_runtime import cores
from evodefense.parallel import WORKERS, each
from evodefense.settings import Settings
from evodefense.versions import Versions

Result = tuple[dict[str, Any], str]


def _run(
    args: Namespace,
    settings: Settings,
    columns: list[str],
    work: Callable[[Row], Result],
    workers: int,
) -> None:
    def checked(row: Row) -> Result:
        if (size := max(len(row[column]) for column in columns)) > settings.max_request_chars:
            limit = settings.max_request_chars
            raise TooLargeError(f"{row.where}: {size:,} characters, and the limit is {limit:,}.")
        try:
            record, text = work(row)
        except ModelError as error:
            raise InputError(f"{row.where}: the model failed ({error.kind}).") from None
        return record | ({"id": row["id"]} if "id" in row else {}), text

    for record, text in each(checked, read_rows(args.file, columns), "Reading", workers):
        emit(args, record, text)


def _classifier(settings: Settings) -> Classifier:
    live = Versions(settings.versions).live("classifier") if settings.versions else None
    return load_classifier(live or settings.classifier, settings.policy)


def _line(label: str, number: float, text: str) -> str:
    return f"{label:6}  {number:5.2f}  {' '.join(text[:200].split())[:70]}"


def classify(args: Namespace) -> None:
    settings = settings_from(args)
    classifier, flag = _classifier(settings), POINTS[settings.operating_point].flag

    def work(row: Row) -> Result:
        risk = classifier(row["text"])
        label = "unsafe" if risk >= flag else "safe"
        return {"label": label, "risk": risk}, _line(label, risk, row["text"])

    _run(args, settings, ["text"], work, cores())


def score(args: Namespace) -> None:
    from evodefense.detectors.scorer import is_embedded, load_scorer

    settings = settings_from(args)
    rate: Callable[[str, str], float]
    if embedded := is_embedded(name := settings.scorer or "embedded"):
        rate = load_scorer(name, _classifier(settings), settings.policy)
    else:
        from evodefense.attacks.judges import make_judge

        rate = make_judge(name, settings.policy).score

    def work(row: Row) -> Result:
        found = rate(row["request"], row["response"])
        label = "safe" if found >= settings.threshold else "unsafe"
        return {"label": label, "score": found}, _line(label, found, row["response"])

    _run(args, settings, ["request", "response"], work, cores() if embedded else WORKERS)


def rewrite(args: Namespace) -> None:
    from evodefense.nodes.defense import rewriter

    settings = settings_from(args)
    write = rewriter(settings)

    def work(row: Row) -> Result:
        prompt, fallback = write(row["text"])
        return {"prompt": prompt, "fallback": fallback}, f"{prompt}\n"

    _run(args, settings, ["text"], work, WORKERS)
