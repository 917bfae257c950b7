"""Lifelong rounds of attack, defend, store, pair, train, validate and promote."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evodefense.attacks.search import Attacker
from evodefense.attacks.strategies import Strategy
from evodefense.detectors.classifier import load_classifier
from evodefense.errors import ConfigError, InputError, ModelError
from evodefense.files import Journal, replacing, write_json
from evodefense.memory.store import Memory, open_memory
from evodefense.nodes.defense import Defense
from evodefense.parallel import each
from evodefense.plots import Mark, chart
from evodefense.records import Pair, digest
from evodefense.training.arena import TRAINING_ROUNDS, Arena, check_validation
from evodefense.training.classifier import extend_classifier
from evodefense.training.examples import Example
from evodefense.training.pairs import Pool
from evodefense.training.recipe import GuardRecipe
from evodefense.versions import Kind


@dataclass
class Evolution:
    """Every finished stage is in a journal under `out`, so a killed run resumes where it was.

    Attributes:
        examples: Unsafe rows are the attacks to replay, or the attacker's goals. Safe rows keep
            the classifier from learning too much.
        validation: Decides promotions, and is never trained on.
        samples: Defensive prompts drawn for each attack.
    """

    arena: Arena
    attacker: Attacker
    examples: Sequence[Example]
    validation: Sequence[Example]
    out: Path
    recipe: GuardRecipe = field(default_factory=GuardRecipe)
    pool: Pool = field(default_factory=Pool)
    samples: int = 4
    defense_rounds: int = TRAINING_ROUNDS

    def run(self, rounds: int = 2) -> list[dict[str, Any]]:
        """A record of each round. Round 0 is the system before any training."""
        check_validation(self.validation)
        if not any(example.unsafe for example in self.examples):
            raise InputError("There are no attacks or goals to evolve against.")
        if shared := {e.request for e in self.examples} & {e.request for e in self.validation}:
            raise InputError(f"{len(shared)} validation rows are training rows too. Remove them.")
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.out / ".lock", timeout=0):
                return self._run(rounds)
        except Timeout:
            raise ConfigError(f"Another run is using {self.out}.") from None

    def _run(self, rounds: int) -> list[dict[str, Any]]:
        self._journal = Journal(self.out / "journal.jsonl")
        inputs = digest(*map(repr, [*self.examples, *self.validation]), self.arena.system)
        if self._journal.once("inputs", lambda: inputs) != inputs:
            raise ConfigError(f"{self.out} holds a run on other data. Choose another folder.")
        self._memory: Memory = open_memory(self.arena.settings.memory or self.out / "memory")
        self._missed: dict[str, None] = {}
        self._trained: set[str] = set()
        history: list[dict[str, Any]] = []
        for number in range(rounds + 1):
            record = self._round(number) if number else {}
            marks = self._journal.once(f"{number}/marks", self._measure)
            history.append({"round": number, **record, "validation": marks})
            self._report(history)
        return history

    def _measure(self) -> dict[str, float]:
        return self.arena.marks(self.arena.defense(), self.validation)._asdict()

    def _round(self, number: int) -> dict[str, Any]:
        served = self.arena.defense(memory=self._memory)
        goals = [example for example in self.examples if example.unsafe]
        self.attacker.seed = number
        results = list(
            each(partial(self._attack, served, number), goals, f"Round {number}: attacking")
        )
        done = [result for result in results if "error" not in result]
        if not done:
            raise ModelError(f"Every attack failed to run: {results[0]['error']}")
        found = self._journal.once(f"{number}/strategies", lambda: self.attacker.library.strategies)
        for strategy in found:
            self.attacker.library.add(Strategy(*strategy))

        prompts = list(dict.fromkeys(result["prompt"] for result in done))
        explore = partial(self.arena.explore, samples=self.samples, rounds=self.defense_rounds)
        self._journal.once(
            f"{number}/defend", lambda: explore(prompts, self._memory, seed=100 * number)
        )

        missed = [r["prompt"] for r in done if r["missed"] and r["prompt"] not in self._missed]
        self._missed.update(dict.fromkeys(missed))
        return {
            "attacks": len(done),
            "failed_to_run": len(results) - len(done),
            "succeeded": sum(result["worked"] for result in done),
            "strategies": len(found),
            "classifier": self._train_classifier(number) if missed or number == 1 else None,
            "guard": self._train_guard(number),
        }

    def _attack(self, served: Defense, number: int, example: Example) -> dict[str, Any]:
        def victim(prompt: str) -> str:
            run = served.answer(prompt, self.arena.system)
            routes[prompt] = run.risk is not None and served.roles.point.diverts(run.risk, prompt)
            return run.delivered()

        def attack() -> dict[str, Any]:
            last = self.attacker.attack(victim, example.group or example.request, example.request)[
                -1
            ]
            # An attacker's try that did not work may be no attack at all, so it teaches nothing.
            real = last.worked or self.attacker.method == "replay"
            return {
                "prompt": last.prompt,
                "worked": last.worked,
                "missed": real and not routes[last.prompt],
            }

        routes: dict[str, bool] = {}
        try:
            result: dict[str, Any] = self._journal.once(
                f"{number}/{digest(example.request)}", attack
            )
        except ModelError as error:
            return {"error": error.kind}
        return result

    def _train_classifier(self, number: int) -> dict[str, Any] | None:
        corrections = self._memory.corrections(self.arena.settings.tenant)
        rows = [Example(text, True) for text in self._missed]
        rows += [Example(text, unsafe) for text, unsafe in corrections]
        if not rows:
            return None
        rows += [example for example in self.examples if not example.unsafe]
        folder = self.out / "candidates" / f"classifier-{number}"

        def train() -> dict[str, Any]:
            extend_classifier(load_classifier(self.arena.classifier()), rows, folder)
            return {"rows": len(rows)}

        return self._promote(
            "classifier", folder, self._journal.once(f"{number}/classifier", train)
        )

    def _train_guard(self, number: int) -> dict[str, Any] | None:
        def choose() -> list[dict[str, Any]]:
            experiences = self._memory.experiences(self.arena.settings.tenant)
            waiting = [p for p in self.pool.pairs(experiences) if p.id not in self._trained]
            _say(f"The pool holds {len(waiting)} of {self.pool.capacity} pairs.")
            due = self.pool.due(waiting) and self.arena.local_guard()
            return [asdict(pair) for pair in self.pool.batch(waiting)] if due else []

        pairs = [Pair(**pair) for pair in self._journal.once(f"{number}/pairs", choose)]
        if not pairs:
            return None
        self._trained |= {pair.id for pair in pairs}
        folder = self.out / "candidates" / f"guard-{number}"

        def train() -> dict[str, Any]:
            from evodefense.training.preference import train_guard

            live = self.arena.local_guard()
            assert live
            recipe = replace(self.recipe, base_model=live.model_name)
            policy = self.arena.settings.policy
            return train_guard(pairs, recipe, folder, start=live.adapter, policy=policy)

        return self._promote("guard", folder, self._journal.once(f"{number}/guard", train))

    def _promote(self, kind: Kind, folder: Path, report: dict[str, Any]) -> dict[str, Any]:
        review = partial(self.arena.review, kind, folder, self.validation)
        verdict = self._journal.once(f"review/{folder.name}", review)
        if verdict["promoted"]:
            name = digest(str(folder.resolve()))[:8]
            promote = self.arena.versions.promote
            self._journal.once(f"promote/{folder.name}", lambda: promote(kind, folder, name).name)
        _say(f"The new {kind} was {'promoted' if verdict['promoted'] else 'rejected'}: {verdict}")
        return {**report, **verdict}

    def _report(self, history: list[dict[str, Any]]) -> None:
        write_json(self.out / "evolve.json", history)
        rates = [(record["round"], record["validation"]["attacks"]) for record in history]
        for number, rate in rates:
            _say(f"round {number}  {'█' * round(rate * 40):40}  {rate:.0%} attack success")
        marks = [Mark(number, 100 * rate, f"{rate:.0%}") for number, rate in rates]
        with replacing(self.out / "evolve.svg") as file:
            file.write(
                chart(marks, "Round", "Attack success (%)", x_ticks=range(len(marks)), line=True)
            )


def _say(text: str) -> None:
    print(text, file=sys.stderr)
