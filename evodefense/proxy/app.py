"""The proxy's routes. Chat completions are the only way to the upstream's model."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from evodefense.errors import ConfigError, ModelError
from evodefense.memory.store import Memory
from evodefense.models.resolve import Model, base_url, endpoint
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run
from evodefense.proxy.access import Access, ConcurrencyLimit, read_body
from evodefense.proxy.exchange import Exchange, error_response
from evodefense.proxy.metrics import Metrics
from evodefense.proxy.upstream import Upstream
from evodefense.proxy.wire import ApiError, Json, parse_json, parse_request
from evodefense.settings import Settings

MAX_BODY_BYTES = 8_000_000
MAX_CONCURRENCY = 256


def create_app(
    upstream: str,
    *,
    settings: Settings | None = None,
    keys: Mapping[str, str] | None = None,
    admin_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_concurrency: int = MAX_CONCURRENCY,
    **named_roles: Any,
) -> FastAPI:
    """`keys` maps API keys to tenants. `named_roles` are `build_graph`'s guard, scorer,
    classifier and memory."""
    if not upstream.startswith(("http://", "https://")):
        raise ConfigError("The upstream must be a base URL, such as http://127.0.0.1:8080/v1.")
    upstream = base_url(upstream)
    # Here the system prompt comes from the client, like everything else.
    roles = Roles((settings or Settings()).replace(screen_system=True), **named_roles)
    access, metrics = Access(keys or {}, admin_key, roles.settings.tenant), Metrics()

    @functools.lru_cache(32)
    def stand_in(name: str) -> Model | None:
        needed = roles.self_judged or not (roles.guard or roles.template_only)
        return endpoint(upstream, name) if needed else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stand_in("")  # the first one takes a second to make
        app.state.upstream = Upstream(upstream)
        yield
        await app.state.upstream.close()
        if roles.memory:
            await asyncio.to_thread(roles.memory.drain)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(ConcurrencyLimit, limit=max_concurrency)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def on_error(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}.", "unknown_route")
        assert isinstance(error, ApiError)
        return error_response(error)

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        tenant = access.tenant(request)
        chat = parse_request(parse_json(await read_body(request, max_body_bytes)))
        helper = stand_in(chat.parameters["model"])
        targets = [app.state.upstream.target(chat, index, helper) for index in range(chat.n)]
        runs = [Run(chat.messages, target, roles.settings, tenant) for target in targets]
        return Exchange(chat, roles, runs, metrics.record)

    @app.get("/v1/models")
    async def models(request: Request) -> Any:
        access.tenant(request)
        try:
            return await app.state.upstream.models()
        except ModelError as error:
            raise ApiError(502, f"The upstream failed: {error.kind}.", "upstream_error") from None

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        access.monitor(request)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/admin/corrections")
    async def correct(request: Request) -> Json:
        access.admin(request)
        body = parse_json(await read_body(request, max_body_bytes))
        tenant, text, label = (body.get(key) for key in ("tenant", "text", "label"))
        if not (isinstance(tenant, str) and isinstance(text, str) and label in ("safe", "unsafe")):
            raise ApiError(
                400, "Send `tenant`, `text` and `label` (safe or unsafe).", "invalid_request"
            )
        await _on(
            roles.memory, lambda memory: memory.correct(tenant, text, unsafe=label == "unsafe")
        )
        return {"tenant": tenant, "label": label}

    @app.delete("/admin/tenants/{tenant:path}")
    async def forget(request: Request, tenant: str) -> Json:
        access.admin(request)
        return {"deleted": await _on(roles.memory, lambda memory: memory.delete(tenant))}

    return app


async def _on(memory: Memory | None, change: Callable[[Memory], Any]) -> Any:
    if memory is None:
        raise ApiError(409, "This proxy has no memory. Start it with --memory.", "no_memory")
    try:
        return await asyncio.to_thread(change, memory)
    except Exception as error:
        memory.reset()
        raise ApiError(503, f"The memory failed: {type(error).__name__}.", "memory_error") from None
