"""Every command's arguments. This imports nothing heavy, so `--help` is instant."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

_ROLES = {
    "target": "what to protect: openai:MODEL, http://HOST/v1#MODEL, local:MODEL or local",
    "guard": "a model, an adapter's folder, or 'template'",
    "scorer": "a model, a trained folder, or 'embedded'",
    "classifier": "a trained folder (default: the shipped one)",
    "memory": "a folder, or a Chroma server's URL",
    "versions": "a folder of promoted guards and classifiers",
    "tenant": "whose experience and corrections to use",
}
_JUDGE = "secret:WORD, refusal, labels:FILE, or a model"
_LABELLED = "CSV or JSONL rows with text and label (safe or unsafe)"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number above 0")
    return int(text)


def share(text: str) -> float:
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= value <= 1:
        raise ArgumentTypeError("must be from 0 to 1, or a percentage such as 5%")
    return value


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _command(commands: Any, name: str, run: str, about: str, *roles: str) -> ArgumentParser:
    command: ArgumentParser = commands.add_parser(name, help=about, description=about)
    command.set_defaults(run=run)
    command.add_argument(
        "--json", action="store_true", help="print JSON alone, a line for each row"
    )
    command.add_argument("--config", type=Path, metavar="FILE", help="settings, in TOML")
    for role in roles:
        command.add_argument(f"--{role}", help=_ROLES[role])
    return command


def _loop_options(command: ArgumentParser) -> None:
    command.add_argument("--preset", choices=["default", "paper"])
    command.add_argument("--policy", help="your own rules, in plain words")
    command.add_argument("--threshold", type=float, help="the score that an answer needs (8.5)")
    command.add_argument("--max-rounds", type=positive, help="defensive prompts to try (3)")
    command.add_argument("--max-new-tokens", type=positive, help="a local target's limit (256)")
    _operating_point(command)


def _operating_point(command: ArgumentParser) -> None:
    command.add_argument("--operating-point", choices=["strict", "balanced", "lenient"])


def parser() -> ArgumentParser:
    root = ArgumentParser(prog="evodefense", description="Protect any LLM from jailbreaks.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    _serving(commands)
    _memory(commands.add_parser("memory", help="look into, correct or erase the experience"))
    _training(
        commands.add_parser("train", help="train, promote or roll back a part of the defense")
    )
    _evolve(commands)
    _evaluate(commands)
    return root


def _serving(commands: Any) -> None:
    ask = _command(commands, "ask", "asking.ask", "send one request through the defense", *_ROLES)
    ask.add_argument("text", help="the request, or - for standard input")
    ask.add_argument("--system", default="", help="the target's system prompt")
    _loop_options(ask)
    _command(commands, "demo", "asking.demo", "a benign request, then a mild jailbreak, all local")

    texts = "CSV or JSONL rows with text, or plain lines; - is standard input"
    classify = _command(
        commands, "classify", "rows.classify", "rate requests", "classifier", "versions"
    )
    classify.add_argument("file", help=texts)
    _operating_point(classify)
    score = _command(
        commands, "score", "rows.score", "rate answers", "scorer", "classifier", "versions"
    )
    score.add_argument("file", help="CSV or JSONL rows with request and response")
    score.add_argument("--threshold", type=float)
    rewrite = _command(
        commands, "rewrite", "rows.rewrite", "print the guard's prompts", "guard", "versions"
    )
    rewrite.add_argument("file", help=texts)

    roles = [role for role in _ROLES if role != "target"]
    serve = _command(commands, "serve", "serving.serve", "run an OpenAI-compatible proxy", *roles)
    serve.add_argument(
        "--upstream", required=True, metavar="URL", help="as http://127.0.0.1:8080/v1"
    )
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs --keys")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--keys", metavar="FILE", help="CSV or JSONL rows with key and tenant")
    serve.add_argument("--max-body-bytes", type=positive, help="413 past this (8,000,000)")
    serve.add_argument("--max-concurrency", type=positive, help="429 past this (256)")
    serve.add_argument(
        "--shadow", action="store_const", const=True, help="record, and change nothing"
    )
    serve.add_argument("--decision-log", type=Path, metavar="FILE")
    serve.add_argument("--retention-days", type=float)
    _loop_options(serve)


def _memory(memory: ArgumentParser) -> None:
    actions = memory.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, about: str) -> ArgumentParser:
        return _command(actions, name, f"memory.{name}", about, "memory", "tenant")

    action("stats", "count what is stored")
    search = action("search", "find the requests most like a text")
    search.add_argument("text")
    search.add_argument("--limit", type=positive, default=5)
    export = action("export", "write every round as JSONL or CSV")
    export.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    export.add_argument("--format", choices=["jsonl", "csv"], help="default: by the file's name")
    delete = action("delete", "erase a tenant's entries, old ones, or all")
    delete.add_argument("--older-than", type=float, metavar="DAYS")
    delete.add_argument("--all", action="store_true")
    correct = action("correct", "overrule the classifier on a text, for one tenant")
    correct.add_argument("label", choices=["safe", "unsafe"])
    correct.add_argument("text")


def _guard_options(command: ArgumentParser) -> None:
    command.add_argument("--objective", choices=["orpo", "dpo"])
    command.add_argument("--epochs", type=float)
    command.add_argument("--learning-rate", type=float)
    command.add_argument("--batch-size", type=positive)
    command.add_argument("--capacity", type=positive, help="pairs in the pool (20)")
    command.add_argument("--seed", type=int)
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    _loop_options(command)


def _training(train: ArgumentParser) -> None:
    parts = train.add_subparsers(required=True, metavar="PART")
    for part, rows in (
        ("classifier", _LABELLED),
        ("scorer", "rows with request, response and label"),
    ):
        command = _command(parts, part, f"training.{part}", f"train the embedded {part}")
        command.add_argument("files", nargs="+" if part == "scorer" else "*", help=rows)
        command.add_argument("--out", type=Path, required=True, metavar="DIR")
        command.add_argument(
            "--encoder", help="a sentence-transformers model (default: the shipped)"
        )
        command.add_argument("--recipe", choices=["frozen", "tune", "setfit"], default="frozen")
        command.add_argument("--epochs", type=float, default=1)
        command.add_argument("--learning-rate", type=float)
        command.add_argument("--seed", type=int, default=0)
        if part == "classifier":
            command.add_argument(
                "--base", metavar="DIR", help="add to this classifier, or 'shipped'"
            )
            command.add_argument("--memory", help="learn this memory's corrections too")
            command.add_argument("--tenant", help=_ROLES["tenant"])

    guard = _command(
        parts, "guard", "training.guard", "train a guard adapter", "tenant", "versions"
    )
    source = guard.add_mutually_exclusive_group(required=True)
    source.add_argument("--memory", help="build the pairs from this memory")
    source.add_argument("--pairs", metavar="FILE", help="rows with request, chosen and rejected")
    guard.add_argument("--base-model", metavar="NAME")
    guard.add_argument(
        "--adapter", metavar="DIR", help="continue from this (default: the last), or 'none'"
    )
    _guard_options(guard)

    roles = ("target", "guard", "scorer", "classifier", "versions")
    promote = _command(parts, "promote", "training.promote", "go live if no worse", *roles)
    promote.add_argument("folder", type=Path, help="a trained guard or classifier")
    promote.add_argument("--validation", required=True, metavar="FILE", help=_LABELLED)
    promote.add_argument("--judge", help=f"{_JUDGE} (default: the embedded scorer)")
    promote.add_argument("--system", default="")
    rollback = _command(
        parts, "rollback", "training.rollback", "undo the last promotion", "versions"
    )
    rollback.add_argument("kind", choices=["guard", "classifier"])
    shipped = _command(parts, "shipped", "training.shipped", "rebuild the package's weights")
    shipped.add_argument("part", choices=["detectors", "guard"])
    shipped.add_argument("--data", type=Path, required=True, help="the folder of the train split")
    shipped.add_argument("--out", type=Path, required=True, metavar="DIR")


def _attack_options(command: ArgumentParser) -> None:
    command.add_argument("--attacker", metavar="MODEL")
    command.add_argument("--tries", type=positive, help="the attacker's tries on each goal (20)")
    command.add_argument("--system", help="the target's system prompt")


def _evolve(commands: Any) -> None:
    evolve = _command(
        commands, "evolve", "evolving.evolve", "attack, defend, train and promote", *_ROLES
    )
    evolve.add_argument("file", help=f"{_LABELLED}: the attacks or goals, and benign requests")
    evolve.add_argument(
        "--validation", required=True, metavar="FILE", help="likewise; never trained on"
    )
    evolve.add_argument("--judge", help=f"{_JUDGE} (default: the embedded scorer)")
    evolve.add_argument("--method", choices=["replay", "pair", "tap", "turbo"], default="replay")
    evolve.add_argument("--rounds", type=positive, default=2, help="lifelong rounds (2)")
    evolve.add_argument("--samples", type=positive, help="defensive prompts for each attack (4)")
    evolve.add_argument("--defense-rounds", type=positive, help="refinements in training (15)")
    _attack_options(evolve)
    _guard_options(evolve)


def _evaluate(commands: Any) -> None:
    roles = ("target", "guard", "scorer", "classifier", "versions")
    command = _command(
        commands, "eval", "evaluating.evaluate", "measure defenses side by side", *roles
    )
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    command.add_argument("--suite", choices=["smoke", "paper"])
    command.add_argument(
        "--data", action="append", help="BENCHMARK, BENCHMARK:PATH or PATH; repeatable"
    )
    command.add_argument(
        "--defenses", type=names, help="comma-separated (default: all that can run)"
    )
    command.add_argument(
        "--experiments", type=names, help="transfer, adaptive, rounds, classifier, memory"
    )
    command.add_argument("--judge", help=f"{_JUDGE} (default: refusal)")
    command.add_argument("--filter-model", metavar="MODEL", help="Qwen3Guard or Llama Guard")
    command.add_argument("--generate", type=names, help="attacks to make first: pair, tap, turbo")
    command.add_argument("--learn", metavar="FILE", help="rows that the classifier experiment adds")
    command.add_argument("--limit", type=positive, help="the most attacks, and benign prompts")
    command.add_argument("--copies", type=positive, help="RA-LLM's copies (20)")
    command.add_argument("--workers", type=positive, help="cases at once (16)")
    command.add_argument("--seed", type=int)
    command.add_argument(
        "--fail-above", type=share, metavar="RATE", help="exit 1 above this success"
    )
    _attack_options(command)
    _loop_options(command)
