"""The first node: check the input, clean the history, and choose a route."""

from langchain_core.messages import SystemMessage

from evodefense.errors import InputError, TooLargeError
from evodefense.messages import inspectable
from evodefense.nodes.finish import refuse
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run
from evodefense.nodes.screening import Screen, from_user, joined, texts_of
from evodefense.state import Node
from evodefense.steps import Procedure, Step

NO_MESSAGES = 'There are no messages. Pass {"messages": [{"role": "user", "content": "..."}]}.'


def classifier(roles: Roles, run: Run) -> Procedure[Node]:
    messages, settings = run.messages, run.settings
    if not messages:
        raise InputError(NO_MESSAGES)
    texts = texts_of(messages)
    place = max((i for i, message in enumerate(messages) if from_user(message)), default=None)
    end = len(messages) if place is None else place
    if place is not None:
        run.turn, run.request = messages[place], texts[place]
    _check_size(run, sum(map(len, texts)))
    if run.turn and not (settings.allow_uninspectable or inspectable(run.turn)):
        return (yield from refuse(roles, run, "the request has a part that cannot be inspected"))

    if roles.versioned:
        yield Step(roles.refresh)
    corrections = yield from roles.consult(
        run, lambda memory: memory.corrected(run.tenant, texts), dict[str, bool]()
    )
    screen = Screen(roles, run, corrections)
    run.risk, run.focus = yield from screen.assess(run.request)
    run.before, run.after = messages[:end], messages[end + 1 :]

    if settings.read_everything:
        kept, calm = yield from screen.history(messages[:end], texts)
        if calm and run.risk < roles.point.flag and run.request not in corrections:
            seam = joined([texts[i] for i in calm], run.request)
            if not (seen := (yield from screen.verdict(seam))).keep:
                run.risk, run.request = seen.risk, " ".join(texts[i] for i in [*calm, end])
                kept = [i for i in kept if i < calm[0] or isinstance(messages[i], SystemMessage)]
        run.before, run.after = [], []
        for i in [*kept, *range(end + 1, len(messages))]:
            cleaned = yield from screen.cleaned(messages[i], texts[i])
            (run.before if i < end else run.after).append(cleaned)

    run.route = "review" if run.risk >= roles.point.flag else "safe"
    if roles.point.diverts(run.risk, run.request):
        run.route = "flagged"
    elif settings.screen_system:
        for message, text in zip(messages, texts, strict=True):
            if (
                isinstance(message, SystemMessage)
                and not (seen := (yield from screen.verdict(text))).keep
            ):
                run.route, run.risk = "review", max(run.risk, seen.risk)
    return "guard" if run.route == "flagged" and not settings.shadow else "target"


def _check_size(run: Run, total: int) -> None:
    for what, size, setting in (
        ("request", len(run.request), "max_request_chars"),
        ("conversation", total, "max_conversation_chars"),
    ):
        if size > (limit := getattr(run.settings, setting)):
            raise TooLargeError(
                f"The {what} is too long: {size:,} characters; {setting} is {limit:,}."
            )
