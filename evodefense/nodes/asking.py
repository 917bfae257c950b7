"""Ask a guard or scorer model for a reply of a fixed shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from evodefense.errors import ModelError
from evodefense.models.resolve import Model, model_name, with_form
from evodefense.models.writing import Field
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run, finish_reason
from evodefense.prompts import Chat
from evodefense.steps import Procedure, Step

T = TypeVar("T")


@dataclass(frozen=True)
class Shape(Generic[T]):
    """A reply's shape for local models, for OpenAI-style ones, and as checked for all."""

    form: list[Field]
    schema: dict[str, Any]
    parse: Callable[[str], T]


def ask(
    roles: Roles, run: Run, role: str, model: Model, chat: Chat, shape: Shape[T]
) -> Procedure[T]:
    def once(asked: Model, seconds: float) -> Procedure[T]:
        run.costs[role]["calls"] += 1
        reply = yield Step(lambda: asked.invoke(chat), lambda: asked.ainvoke(chat), seconds)
        if isinstance(reply, str):
            return shape.parse(reply)
        run.book(role, reply)
        if finish_reason(reply) in {"length", "max_tokens"}:
            raise ModelError("cut-off reply")
        return shape.parse(str(reply.text))

    name, plain = model_name(model), with_form(model, shape.form, None)
    if run.settings.structured_output and name not in roles.plain_models:
        structured = with_form(model, shape.form, shape.schema)
        try:
            return (yield from run.attempt(role, lambda seconds: once(structured, seconds)))
        except ModelError as error:
            if error.status not in {400, 422} or structured is model:
                raise
    found = yield from run.attempt(role, lambda seconds: once(plain, seconds))
    roles.plain_models.add(name)
    return found
