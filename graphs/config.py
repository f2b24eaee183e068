"""The `args` of a Triptych application."""

from ipaddress import ip_address
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from cluster.pools import Pool
from triptych.settings import MIB, Limits, ModelSettings, Replicas, Settings

ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]


class IngressSettings(Replicas):
    min_replicas: PositiveInt = 1


class CacheSettings(Settings):
    max_bytes: NonNegativeInt = 512 * MIB


class GraphConfig(Settings):
    models: Annotated[dict[ModelName, ModelSettings], Field(min_length=1)]
    pools: dict[str, Pool] = Field(default_factory=dict)
    ingress: IngressSettings = IngressSettings()
    media: Replicas = Replicas()
    cache: CacheSettings = CacheSettings()
    limits: Limits = Limits()
    allow_unauthenticated: bool = False

    def check_exposure(self, host: str | None, has_key: bool) -> None:
        if not (has_key or self.allow_unauthenticated or _is_loopback(host)):
            raise ValueError(
                f"host {host} is open to other machines, and there is no API key. Set TRIPTYCH_API_KEY, or set "
                "http_options.host to 127.0.0.1, or put allow_unauthenticated: true in the application's args"
            )


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False
