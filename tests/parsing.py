"""The /v1/ocr route's handler, over stages in this process."""

import json

from deployments.api.catalog import Catalog
from deployments.api.ocr import recognise
from deployments.api.ocr_schema import OcrRequest
from deployments.topology import Topology
from tests.pictures import data_url


async def parse_pages(kind, context, data, mode="model", **fields):
    name = kind.model.name
    catalog = Catalog(Topology({name: kind}, {}, [], {}), {name: kind.tasks(context)}, 8)
    response = await recognise(
        catalog, OcrRequest(model=name, document={"document_url": data_url(data)}, mode=mode, **fields)
    )
    return json.loads(response.body)["pages"]
