"""The routes for transcriptions. There are none yet."""

from fastapi import APIRouter
from pydantic import BaseModel

from deployments.api.catalog import Catalog
from triptych.settings import Limits

BODIES: tuple[type[BaseModel], ...] = ()


def routes(catalog: Catalog, limits: Limits) -> APIRouter:
    return APIRouter()
