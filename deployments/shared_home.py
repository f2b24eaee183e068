"""Whether all the replicas of an ingress see one TRIPTYCH_HOME.

Equal paths prove nothing on a cluster. So each replica leaves a marker file in its home as it starts, and lists the
marker's name in Ray's key-value store. The home is shared if it holds every marker on that list.
"""

import uuid
from contextlib import suppress
from pathlib import Path

from ray.experimental import internal_kv

from triptych.errors import Unavailable

_NAMESPACE = b"triptych"


class SharedHome:
    """The list keeps the replicas that have ended, since their homes may hold files. A new build starts a new list."""

    def __init__(self, home: Path, build_id: str) -> None:
        self._home = home
        self._markers = home / "replicas"
        self._build_id = build_id
        self._name = f"{build_id}-{uuid.uuid4().hex}"
        self._registered = False
        # A graph that stores nothing must serve even if it cannot write its home.
        with suppress(Unavailable):
            self._register()

    def check(self) -> None:
        if not self._registered:
            self._register()
        names = internal_kv._internal_kv_list(self._build_id, namespace=_NAMESPACE)
        if not all((self._markers / name.decode()).exists() for name in names):
            raise Unavailable(
                f"Files and batches are refused, because the ingress replicas do not share TRIPTYCH_HOME ({self._home})"
                ". Mount one volume there on all their nodes, or run them all on the head, and deploy the graph again.",
                "home_not_shared",
            )

    def _register(self) -> None:
        try:
            self._home.mkdir(0o700, parents=True, exist_ok=True)
            self._markers.mkdir(exist_ok=True)
            (self._markers / self._name).touch()
        except OSError as error:
            raise Unavailable(f"TRIPTYCH_HOME cannot be used: {error}", "storage_failed") from error
        internal_kv._internal_kv_put(self._name, b"", namespace=_NAMESPACE)
        self._registered = True
