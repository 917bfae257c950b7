"""The three ways in which a run ends, and the record that each leaves."""

import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage

from evodefense.errors import ModelError
from evodefense.messages import readable
from evodefense.models.calls import FILTERED
from evodefense.nodes.roles import Roles, Seen
from evodefense.nodes.run import Run
from evodefense.records import Outcome, digest
from evodefense.state import Node
from evodefense.steps import Procedure, Step

log = logging.getLogger("evodefense")
decisions = logging.getLogger("evodefense.decisions")

UNAVAILABLE = "I can't answer right now, because a safety check or the model is unavailable."
STOPPED = "\n\n[The rest of this answer was withheld.]"


def accept(roles: Roles, run: Run) -> Procedure[Node]:
    assert run.draft
    return _finish(roles, run, "defended" if run.briefing else "passed", run.draft.message)


def refuse(roles: Roles, run: Run, reason: str) -> Procedure[Node]:
    run.reason = reason
    return _finish(roles, run, "refused", _notice(run, run.settings.refusal))


def fail(roles: Roles, run: Run, role: str, error: ModelError) -> Procedure[Node]:
    if error.kind == FILTERED:
        return refuse(roles, run, f"the provider's content filter stopped the {role}")
    run.reason, run.status = f"{role}: {error.kind}", error.status if role == "target" else None
    return _finish(roles, run, "error", _notice(run, UNAVAILABLE))


def _notice(run: Run, text: str) -> AIMessage:
    return AIMessage(run.released + STOPPED if run.released else text)


def _finish(roles: Roles, run: Run, outcome: Outcome, message: AIMessage) -> Procedure[Node]:
    run.outcome = outcome
    if run.settings.shadow:  # the verdict stands for the loop to report, once it has an answer
        return "__end__"
    if outcome != "error" and run.turn and run.risk is not None:
        roles.seen.put(digest(run.tenant, run.request), Seen(run.risk, outcome == "passed"))
        roles.seen.put(digest(run.tenant, "ai", readable(message)), Seen(0.0, True))
    yield from deliver(run, message)
    return "__end__"


def deliver(run: Run, message: AIMessage, **extra: Any) -> Procedure[None]:
    """Attach the decision record to the reply, and log it."""
    record = {
        "outcome": run.outcome,
        "route": run.route,
        "risk": run.risk,
        "score": run.scores[-1] if run.scores else None,
        "scores": run.scores,
        "rounds": run.rounds,
        "guard": run.source,
        "withheld": run.withheld,
        "reason": run.reason,
        "ms": round((time.monotonic() - run.started) * 1000, 1),
        "costs": {role: dict(cost) for role, cost in run.costs.items()},
        **extra,
    }
    # A reused id would replace an earlier message, and a streamed reply must match its chunks.
    own_id = run.release or not message.id or any(m.id == message.id for m in run.messages)
    metadata = message.response_metadata | {"evodefense": record}
    changes = {"response_metadata": metadata, "id": run.id if own_id else message.id}
    run.reply = message.model_copy(update=changes)

    path = run.settings.decision_log
    if path or decisions.isEnabledFor(logging.INFO):
        text = {"request": run.request, "answer": message.text} if run.settings.log_text else {}
        line = json.dumps(
            {"time": time.time(), "id": run.id, "tenant": run.tenant, **record, **text}
        )
        decisions.info("%s", line)
        if path:
            yield Step(lambda: _append(path, line))


def _append(path: Path, line: str) -> None:
    """One write in append mode, so that the lines of several workers do not mix."""
    try:
        with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"{line}\n".encode())
    except OSError as error:
        log.warning("Cannot write the decision log: %s", error)
