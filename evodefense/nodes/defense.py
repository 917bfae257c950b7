"""A target and its roles, ready to answer outside a graph."""

from collections.abc import Callable

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda

from evodefense import steps
from evodefense.models.resolve import ModelLike, resolve
from evodefense.nodes.guard import write
from evodefense.nodes.loop import defend
from evodefense.nodes.roles import ClassifierLike, MemoryLike, Roles, ScorerLike
from evodefense.nodes.run import Run
from evodefense.nodes.screening import Screen
from evodefense.nodes.target import langchain_target
from evodefense.settings import Settings


def conversation(text: str, system: str = "") -> list[BaseMessage]:
    return [SystemMessage(system), HumanMessage(text)] if system else [HumanMessage(text)]


class Defense:
    """The default local model is too small to judge, so with it the scorer is the embedded one."""

    def __init__(
        self,
        settings: Settings,
        target: ModelLike | None = None,
        guard: ModelLike | None = None,
        scorer: ScorerLike | None = None,
        classifier: ClassifierLike | None = None,
        memory: MemoryLike | None = None,
    ) -> None:
        target = (settings.target or "local") if target is None else target
        if target == "local":
            guard, scorer = (
                guard or settings.guard or "local",
                scorer or settings.scorer or "embedded",
            )
        self.target = langchain_target(resolve(target, max_tokens=settings.max_new_tokens))
        self.roles = Roles(settings, guard, scorer, classifier, memory)

    def answer(self, text: str, system: str = "") -> Run:
        """The finished run, rejected drafts included: for training and evaluation, not serving."""
        settings = self.roles.settings
        run = Run(conversation(text, system), self.target, settings, settings.tenant)
        steps.run(defend(self.roles, run))
        return run


def rewriter(settings: Settings) -> Callable[[str], tuple[str, bool]]:
    """The guard alone. For a request, it gives the prompt and whether the template wrote it."""
    roles = Roles(settings.replace(memory=None), settings.guard or "local", "embedded")
    nobody = langchain_target(RunnableLambda(str))._replace(model=None)

    def rewrite(text: str) -> tuple[str, bool]:
        run = Run([], nobody, settings, settings.tenant, request=text)
        run.focus = steps.run(Screen(roles, run, {}).assess(text)).focus
        return steps.run(write(roles, run)).text, run.source == "template"

    return rewrite
