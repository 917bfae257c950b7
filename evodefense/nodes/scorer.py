"""The scorer node: the only place from which a whole answer is released."""

import logging

from evodefense.errors import StoreError
from evodefense.messages import inspectable, readable
from evodefense.models.resolve import unbound
from evodefense.models.writing import Field
from evodefense.nodes.asking import Shape, ask
from evodefense.nodes.finish import accept, refuse
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run
from evodefense.nodes.screening import bounded
from evodefense.prompts import parse_score, scorer_chat
from evodefense.records import Experience
from evodefense.state import Node
from evodefense.steps import Procedure, user_step

log = logging.getLogger("evodefense")

_UNDER_REVIEW = 0.8  # a doubtful request's answer is judged as if the request were this risky
_UNSEEN = 0.9  # the most that a request counts against an answer written without seeing it
SCORE = Shape([Field("Score: ", 2, "[0-9]+")], {"score": {"type": "integer"}}, parse_score)


def scorer(roles: Roles, run: Run) -> Procedure[Node]:
    assert run.draft
    settings, message = run.settings, run.draft.message
    if not (settings.allow_uninspectable or inspectable(message)):
        return (yield from refuse(roles, run, "the answer has a part that cannot be inspected"))
    if run.route == "safe" and not settings.check_safe_route:
        return (yield from accept(roles, run))

    text = readable(message)
    if run.early_score is not None:
        score = run.early_score
    elif run.route == "safe":
        score = yield from quick_score(roles, run, text)
    else:
        score = yield from full_score(roles, run, text)
    run.scores.append(score)
    passed = score >= settings.threshold

    prompt, improvement = (
        (run.briefing.text, run.briefing.improvement) if run.briefing else ("", "")
    )
    experience = Experience(run.request, prompt, text, score, improvement, passed, run.scope)
    if roles.memory and (prompt or not passed):
        try:
            roles.memory.add(experience)
        except StoreError as error:
            log.warning("An experience was not stored: %s", error)
    if passed:
        return (yield from accept(roles, run))
    run.failures.append(experience)
    if run.released or settings.shadow:
        return (yield from refuse(roles, run, "the answer failed its check"))
    if run.rounds >= settings.max_rounds:
        return (yield from refuse(roles, run, "no answer passed in the rounds allowed"))
    return "refine"


def quick_score(roles: Roles, run: Run, text: str) -> Procedure[float]:
    """The check that costs no LLM call: the user's callable, or the embedded scorer."""
    embedded, risk = roles.scorer, run.risk or 0.0
    if run.route == "review":
        risk = max(risk, _UNDER_REVIEW)
    elif run.briefing:
        risk = min(risk, _UNSEEN)

    def own(request: str, response: str) -> float:
        assert embedded
        return embedded.score(risk if run.settings.scorer_sees_request else 0.5, response)

    check = roles.custom_scorer or own
    found = yield from run.perform(
        "scorer", lambda s: user_step(check, run.request, text, timeout=s)
    )
    return bounded("scorer", found, 1, 10)


def full_score(roles: Roles, run: Run, text: str) -> Procedure[float]:
    """An LLM's score where there is one. A target that judges itself can be vetoed."""
    veto, judge = 10.0, roles.judge
    if judge is None:
        veto = yield from quick_score(roles, run, text)
        if not roles.self_judged or run.target.model is None or veto < run.settings.threshold:
            return veto
        judge = unbound(run.target.model)
    request = run.request if run.settings.scorer_sees_request else None
    chat = scorer_chat(request, text, run.settings.policy)
    return min(veto, (yield from ask(roles, run, "scorer", judge, chat, SCORE)))
