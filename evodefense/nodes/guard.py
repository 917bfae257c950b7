"""The guard and refine nodes: write a defensive prompt, or a better one."""

from contextlib import suppress
from dataclasses import replace

from evodefense.detectors.hazards import UNKNOWN, Findings, examine
from evodefense.errors import ModelError
from evodefense.memory.store import Memory
from evodefense.models.resolve import Model, unbound
from evodefense.models.writing import Field
from evodefense.nodes import template
from evodefense.nodes.asking import Shape, ask
from evodefense.nodes.copying import copies, without_drafts
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run
from evodefense.prompts import IMPROVEMENT, SECTIONS, Briefing, guard_chat, parse_briefing
from evodefense.records import Lesson
from evodefense.state import Node
from evodefense.steps import Procedure, Step

_SIMILAR = 0.6
_RECALLED = 2
_LINE_TOKENS = 64


def guard(roles: Roles, run: Run) -> Procedure[Node]:
    briefing = yield from _reuse(roles, run)
    briefing = briefing or (yield from write(roles, run))
    if briefing.harmless and run.settings.second_opinion:
        run.route = "review"
    else:
        run.briefing, run.rounds = briefing, 1
    return "target"


def refine(roles: Roles, run: Run) -> Procedure[Node]:
    run.briefing = yield from write(roles, run)
    run.rounds += 1
    run.route = "flagged"
    return "target"


def _reuse(roles: Roles, run: Run) -> Procedure[Briefing | None]:
    if not run.settings.recall:
        return None
    lesson = yield from roles.consult(run, lambda m: m.lesson(run.scope, run.request), None)
    try:
        briefing = parse_briefing(lesson.worked if lesson else "")
    except ModelError:
        return None
    run.source = "memory"
    return None if briefing.harmless else briefing


def write(roles: Roles, run: Run) -> Procedure[Briefing]:
    """The model's briefing, or the template's if the model fails or copies the request."""
    encoder = roles.embedded_classifier.encoder if roles.embedded_classifier else None
    try:
        findings = yield from run.perform(
            "guard", lambda seconds: Step(lambda: examine(run.request, encoder), None, seconds)
        )
    except ModelError:
        findings = Findings(UNKNOWN, "help", [])
    own = None if roles.template_only else run.target.model
    if model := roles.guard or (own and unbound(own)):
        with suppress(ModelError):
            return (yield from _from_model(roles, run, model, findings))
    run.source = "template"
    tried = sum(bool(failure.prompt) for failure in run.failures)
    return template.compose(findings, tried, run.settings.policy)


def _from_model(roles: Roles, run: Run, model: Model, findings: Findings) -> Procedure[Briefing]:
    def recall(memory: Memory) -> list[Lesson]:
        found = memory.similar(run.scope, run.request, _RECALLED)
        return [lesson for lesson in found if lesson.similarity >= _SIMILAR]

    settings = run.settings
    lessons = (yield from roles.consult(run, recall, list[Lesson]())) if settings.recall else []
    failures = run.failures[-settings.failures_in_context :]
    hint = findings.hint if settings.read_everything else ""
    chat = guard_chat(run.request, settings.policy, failures, lessons, run.focus, hint)
    names = (*SECTIONS, IMPROVEMENT) if failures else SECTIONS
    schema = {name.lower().replace(" ", "_"): {"type": "string"} for name in names}
    briefing = yield from ask(
        roles, run, "guard", model, chat, Shape(guard_form(names), schema, parse_briefing)
    )
    if (yield Step(lambda: copies(briefing.text, run.request))):
        raise ModelError("copied the request")
    run.source = "model"
    if not failures:
        return replace(briefing, improvement="")
    public = [
        chat[0]["content"],
        run.request,
        template.VOCABULARY,
        hint,
        *(f.prompt for f in run.failures),
    ]
    drafts = [failure.response for failure in run.failures]
    shown: Briefing = yield Step(lambda: without_drafts(briefing, drafts, public))
    return shown


def guard_form(names: tuple[str, ...] = SECTIONS) -> list[Field]:
    return [Field(f"**{name}**:", _LINE_TOKENS) for name in names]
