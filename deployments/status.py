"""What Serve's controller says of an application.

`serve.status` validates every deployment's config anew, which takes a tenth of a second of a core.
"""

from typing import Any

from ray.serve.context import _get_global_client


def application_status(name: str) -> dict[str, Any]:
    """As in Serve's REST API: `status`, `message` and `deployments`, which have the first two and `replicas`."""
    client: Any = _get_global_client()
    return dict(client.get_serve_details()["applications"][name])
