"""Who may call the proxy, and how much at once."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from evodefense.errors import InputError
from evodefense.files import read_rows
from evodefense.proxy.exchange import error_response
from evodefense.proxy.wire import ApiError
from evodefense.records import digest


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def read_keys(path: str | Path) -> dict[str, str]:
    """Each key's tenant, from rows with `key` and `tenant`."""
    keys: dict[str, str] = {}
    for row in read_rows(path, ["key", "tenant"]):
        key, tenant = row["key"].strip(), row["tenant"].strip()
        if not key or not tenant or keys.setdefault(key, tenant) != tenant:
            raise InputError(f"{row.where}: each key needs exactly one tenant.")
    if not keys:
        raise InputError(f"{path} lists no keys.")
    return keys


class Access:
    """Keys are looked up by their hash, so the time taken tells nothing about them."""

    def __init__(self, keys: Mapping[str, str], admin_key: str | None, tenant: str) -> None:
        self._tenants = {digest(key): name for key, name in keys.items()}
        self._admin = digest(admin_key) if admin_key else None
        self._default = tenant

    def tenant(self, request: Request) -> str:
        if self._tenants:
            if (tenant := self._tenants.get(_key(request))) is None:
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
            return tenant
        # A web page can reach loopback too, under a name of its own or with its origin attached.
        if not is_loopback(request.url.hostname) or "origin" in request.headers:
            raise ApiError(403, "Without API keys, only local programs may call.", "forbidden")
        return self._default

    def admin(self, request: Request) -> None:
        if _key(request) != self._admin:
            raise ApiError(403, "This needs the key in EVODEFENSE_ADMIN_KEY.", "forbidden")

    def monitor(self, request: Request) -> None:
        """Counts of outcomes would tell a client what was flagged, so they are the operator's."""
        (self.admin if self._tenants else self.tenant)(request)


def _key(request: Request) -> str:
    return digest(request.headers.get("authorization", "").partition(" ")[2].strip())


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The body is over {limit:,} bytes.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for data in request.stream():
        body += data
        if len(body) > limit:
            raise too_large
    return bytes(body)


class ConcurrencyLimit:
    """Refuses, and does not queue, the completions past the limit."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._free = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif not self._free:
            busy = ApiError(429, "Too many requests at once. Try again.", "rate_limit_exceeded")
            await error_response(busy)(scope, receive, send)
        else:
            self._free -= 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._free += 1
