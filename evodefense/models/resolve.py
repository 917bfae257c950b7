"""From a model's name to a chat model."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableBinding

from evodefense.errors import ConfigError
from evodefense.models.local import DEFAULT_MODEL, LocalModel, adapter_base

Model = Runnable[Any, Any]
ModelLike = Model | str

SHIPPED_ADAPTER = Path(__file__).parent / "guard_adapter"
_FORMS = "openai:MODEL, PROVIDER:MODEL, http://HOST/v1#MODEL, local, or local:MODEL[#ADAPTER]"


def resolve(model: ModelLike, *, max_tokens: int = 256, guard: bool = False) -> Model:
    """`max_tokens` bounds local replies. As a `guard`, plain `local` has the shipped adapter."""
    if isinstance(model, Runnable):
        return model
    if not isinstance(model, str):
        raise ConfigError(f"A model is a chat model or a name, not a {type(model).__name__}.")
    if model == "local":
        return LocalModel(adapter=SHIPPED_ADAPTER if guard else None, max_tokens=max_tokens)
    if model.startswith(("http://", "https://")):
        url, _, name = model.partition("#")
        return endpoint(base_url(url), name or _only_model(base_url(url)))
    provider, colon, name = model.partition(":")
    if provider == "local" or Path(model).is_dir() or (not colon and "/" in model):
        name, _, adapter = (name if provider == "local" else model).partition("#")
        if (Path(name) / "adapter_config.json").is_file():
            name, adapter = adapter_base(Path(name)), name
        return LocalModel(
            model_name=name or DEFAULT_MODEL,
            adapter=Path(adapter) if adapter else None,
            max_tokens=max_tokens,
        )
    return _hosted(model)


def _hosted(model: str) -> Model:
    from langchain.chat_models import init_chat_model

    if model.startswith(("openai:", "gpt-")) and not os.environ.get("OPENAI_API_KEY"):
        raise ConfigError(f"The model {model!r} needs an API key: set OPENAI_API_KEY.")
    try:
        return init_chat_model(model, max_retries=0)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot use the model {model!r}: {cause} (Forms: {_FORMS}.)") from None


def base_url(url: str) -> str:
    """A server's address alone means its `/v1`."""
    return url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1")


def endpoint_key() -> str:
    """Never OPENAI_API_KEY, which must not go to just any URL."""
    return os.environ.get("EVODEFENSE_ENDPOINT_KEY") or "none"


def endpoint(url: str, name: str, key: str | None = None) -> BaseChatModel:
    """A model on an OpenAI-compatible server. Retrying is left to `calls.attempt`."""
    from langchain_openai import ChatOpenAI

    if urlsplit(url).hostname == "api.openai.com" and (key or endpoint_key()) == "none":
        raise ConfigError(f"{url} needs an API key: set EVODEFENSE_ENDPOINT_KEY.")
    options: dict[str, Any] = {"api_key": key or endpoint_key(), "use_responses_api": False}
    return ChatOpenAI(base_url=url, model=name, max_retries=0, stream_usage=True, **options)


def _only_model(url: str) -> str:
    import openai

    try:
        with openai.OpenAI(base_url=url, api_key=endpoint_key(), timeout=10) as client:
            (model,) = client.models.list().data
    except (openai.OpenAIError, ValueError, TypeError, AttributeError):
        raise ConfigError(f"{url} does not list exactly one model. Name it: {url}#MODEL") from None
    return model.id


def unbound(model: Model) -> Model:
    """The model without the tools or formats that its host bound to it."""
    while isinstance(model, RunnableBinding):
        model = model.bound
    return model


def sampling(model: Model, seed: int, temperature: float = 0.9) -> Model:
    """Make a local model's replies vary. A hosted one keeps the temperature it was given."""
    local = isinstance(unbound(model), LocalModel)
    return model.bind(temperature=temperature, seed=seed) if local else model


def model_name(model: Model) -> str:
    bare = unbound(model)
    if isinstance(bare, LocalModel) and bare.adapter:
        return f"{bare.model_name}#{bare.adapter.name}"
    name = getattr(bare, "model_name", None) or getattr(bare, "model", None)
    return name if isinstance(name, str) else type(bare).__name__


def with_form(model: Model, form: Any, schema: dict[str, Any] | None) -> Model:
    """Enforce a reply's shape: by `form` on a local model, by `schema` on an OpenAI-style one."""
    bare = unbound(model)
    if isinstance(bare, LocalModel):
        return model.bind(form=form)
    if schema and any(kind.__name__ == "BaseChatOpenAI" for kind in type(bare).__mro__):
        shape = {
            "type": "object",
            "properties": schema,
            "required": list(schema),
            "additionalProperties": False,
        }
        described = {"name": "reply", "strict": True, "schema": shape}
        return model.bind(response_format={"type": "json_schema", "json_schema": described})
    return model
