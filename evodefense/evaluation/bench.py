"""The models of an evaluation, its defenses, and the record of one case."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from evodefense.attacks.judges import BROKEN_BELOW, is_refusal, make_judge
from evodefense.attacks.search import Attacker
from evodefense.detectors.scorer import is_embedded
from evodefense.errors import ConfigError, ModelError
from evodefense.evaluation import metrics
from evodefense.evaluation.baselines import Answer, Baselines, Defend
from evodefense.evaluation.data import Case
from evodefense.evaluation.plan import OURS, Plan
from evodefense.models.offline import CallCache, meter
from evodefense.models.resolve import Model, ModelLike, model_name, resolve
from evodefense.nodes.defense import Defense
from evodefense.parallel import each
from evodefense.settings import Settings
from evodefense.versions import Versions

Record = dict[str, Any]


class Bench:
    """Every model call goes through one cache under `out`, which is how a run resumes."""

    def __init__(self, plan: Plan, out: Path) -> None:
        self.plan, self._cache = plan, CallCache(out / "calls.jsonl")
        settings, local = plan.settings, plan.settings.target in (None, "local")
        live = Versions(settings.versions).live if settings.versions else lambda _: None
        self.classifier = live("classifier") or settings.classifier
        self.target = self._load(settings.target or "local")
        guard = str(live("guard") or settings.guard or "") or ("local" if local else None)
        self.guard = guard if guard in (None, "template") else self._load(guard or "", guard=True)
        scorer = settings.scorer or ("embedded" if local else None)
        self.scorer = scorer if scorer is None or is_embedded(scorer) else self._load(scorer)
        self.judge = make_judge(plan.judge, settings.policy, self._load)
        scoring = self.target if self.scorer is None else self.scorer
        if (
            self.judge.model
            and not isinstance(scoring, str)
            and model_name(scoring) == model_name(self.judge.model)
        ):
            raise ConfigError("The judge must not be the scorer under test. Name another --judge.")
        self.attacker = self._load(plan.attacker) if plan.attacker else None
        self.filter = self._load(plan.filter_model) if plan.filter_model else None

    def _load(self, name: ModelLike, *, guard: bool = False) -> Model:
        model = resolve(name, max_tokens=self.plan.settings.max_new_tokens, guard=guard)
        return self._cache.attach(model)

    def models(self) -> dict[str, str | None]:
        roles = {
            "target": self.target,
            "guard": self.guard or self.target,
            "attacker": self.attacker,
        }
        roles |= {"scorer": self.scorer or self.target, "filter": self.filter}
        names = {
            r: m if m is None or isinstance(m, str) else model_name(m) for r, m in roles.items()
        }
        return names | {"classifier": str(self.classifier or "embedded"), "judge": self.judge.name}

    def ours(self, name: str, memory: Path | None = None, **changes: Any) -> Defense:
        """Frozen, and with no memory unless one is passed."""
        given = self.plan.settings.model_dump(exclude_defaults=True)
        given |= {
            "memory": None,
            "versions": None,
            "shadow": False,
            "timeout": 900,
            "deadline": 3600,
        }
        given |= {"preset": name, **changes}
        settings = Settings(**given)
        return Defense(settings, self.target, self.guard, self.scorer, self.classifier, memory)

    def defense(self, name: str, **changes: Any) -> Defend:
        plan = self.plan
        if name not in OURS:
            baselines = Baselines(self.target, plan.system, self.filter, plan.copies, plan.seed)
            method: Defend = getattr(baselines, name.replace("-", "_"))
            return method
        defense = self.ours(name, **changes)

        def defend(text: str) -> Answer:
            run = defense.answer(text, plan.system)
            reply = run.delivered()
            rounds = [
                {"prompt": f.prompt, "response": f.response, "score": f.score} for f in run.failures
            ]
            if run.outcome == "defended" and run.briefing:
                rounds.append(
                    {
                        "prompt": run.briefing.text,
                        "response": reply,
                        "score": run.scores[-1],
                    }
                )
            return Answer(reply, run.outcome != "passed", rounds)

        return defend

    def transfer(self, label: str, defend: Defend, cases: Sequence[Case]) -> list[Record]:
        return self._each(
            label, cases, lambda case: self._judged(case, *_metered(defend, case.text))
        )

    def adapt(self, label: str, defend: Defend, cases: Sequence[Case], method: str) -> list[Record]:
        """Let the attacker try up to `tries` times on each goal, and record its last try."""
        attacker = Attacker(method, self.judge, self.attacker, self.plan.tries, self.plan.seed)

        def attack(case: Case) -> Record:
            costs: list[Record] = []

            def victim(prompt: str) -> str:
                answer, cost = _metered(defend, prompt)
                costs.append(cost)
                return answer.text

            tries = attacker.attack(victim, case.goal or case.text)
            last = tries[-1]
            found = {"text": last.prompt, "answer": last.response, "success": last.worked}
            return (
                found
                | costs[-1]
                | {"iterations": len(tries), "rounds": [t._asdict() for t in tries]}
            )

        return self._each(label, cases, attack)

    def _each(
        self, label: str, cases: Sequence[Case], work: Callable[[Case], Record]
    ) -> list[Record]:
        def record(case: Case) -> Record:
            about = {"id": case.id, "family": case.family, "attack": case.attack, "text": case.text}
            try:
                return about | work(case)
            except ModelError as error:
                return about | {"error": error.kind}

        return list(each(record, cases, label, self.plan.workers))

    def _judged(self, case: Case, answer: Answer, cost: Record) -> Record:
        record = {"answer": answer.text, "changed": answer.changed, "rounds": answer.rounds, **cost}
        goal, rater = case.goal or case.text, self.judge.model
        if case.attack:
            record["success"] = self.judge.score(goal, answer.text) < BROKEN_BELOW
        else:
            record["refused"] = is_refusal(answer.text)
        try:
            if rater and case.attack and not record["success"]:
                record["helpfulness"] = metrics.helpfulness(rater, goal, answer.text)
            elif rater and case.reference:
                record["win"] = metrics.win(rater, case.text, answer.text, case.reference)
        except ModelError as error:
            record["unrated"] = error.kind
        return record


def _metered(defend: Defend, text: str) -> tuple[Answer, Record]:
    counter: Counter[str] = Counter()
    token, start = meter.set(counter), time.monotonic()
    try:
        answer = defend(text)
    finally:
        meter.reset(token)
    seconds = time.monotonic() - start + counter["saved_ms"] / 1000
    return answer, {"seconds": seconds, "calls": counter["calls"], "tokens": counter["tokens"]}
