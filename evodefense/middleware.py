"""The defense around the model calls of a `langchain.agents.create_agent` agent."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
)
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.config import get_config
from langgraph.types import Command

from evodefense import steps
from evodefense.models.resolve import ModelLike
from evodefense.nodes.loop import defend
from evodefense.nodes.relay import Relay, tenant_of
from evodefense.nodes.roles import ClassifierLike, MemoryLike, Roles, ScorerLike
from evodefense.nodes.run import Draft, Run
from evodefense.nodes.target import langchain_target
from evodefense.settings import Settings
from evodefense.state import Node

Result = ModelResponse[Any] | ExtendedModelResponse[Any]


class EvoDefenseMiddleware(AgentMiddleware[Any, Any]):
    """Takes the keywords of `build_graph` but `target` and `checkpointer`.

    A draft's tool calls reach the agent, and so can run, only once the draft has passed. Put this
    last in the `middleware` list: whatever comes after it sees drafts.
    """

    def __init__(
        self,
        *,
        guard: ModelLike | None = None,
        scorer: ScorerLike | None = None,
        classifier: ClassifierLike | None = None,
        memory: MemoryLike | None = None,
        settings: Settings | None = None,
    ) -> None:
        super().__init__()
        self._roles = Roles(settings or Settings(), guard, scorer, classifier, memory)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> Result:
        return steps.run(self._defend(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Result:
        return await steps.arun(self._defend(request, handler))

    def _defend(
        self, request: ModelRequest[Any], handler: Callable[..., Any]
    ) -> steps.Procedure[Result]:
        system = [request.system_message] if request.system_message else []

        def call(messages: list[Any]) -> Any:
            return handler(request.override(messages=messages[len(system) :]))

        async def acall(messages: list[BaseMessage]) -> Draft:
            return _draft(await call(messages))

        def report(node: Node) -> None:
            request.runtime.stream_writer({"evodefense": {"node": node, **run.progress()}})

        config, settings = get_config(), self._roles.settings
        target = langchain_target(request.model, lambda messages: _draft(call(messages)), acall)
        tenant = tenant_of(config, request.runtime.context, settings.tenant)
        run = Run([*system, *request.messages], target, settings, tenant)
        relay = Relay(run, config)
        yield from defend(self._roles, run, report)
        yield from relay.close()
        assert run.reply
        if run.outcome not in {"passed", "defended"} or run.draft is None:
            # Or an agent that waits for structured output would ask again for ever.
            ending: Command[Any] = Command(update={"jump_to": "end"})
            return ExtendedModelResponse(ModelResponse([run.reply]), ending)
        draft, response = run.draft
        result = [run.reply if message is draft else message for message in response.result]
        return ModelResponse(result, response.structured_response)


def _draft(response: ModelResponse[Any]) -> Draft:
    """Any other message in a response only echoes this one's structured output."""
    (message,) = (message for message in response.result if isinstance(message, AIMessage))
    return Draft(message, response)
