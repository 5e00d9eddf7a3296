"""The `Lease` protocol on a Kubernetes Lease object.

The object's resource version makes every update a compare-and-swap. The fields of `LeaseState` that
its spec has no place for are annotations.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.models.coordination_v1 import LeaseSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.coordination_v1 import Lease

from shardwell.protocol.errors import InvalidInputError, UnavailableError
from shardwell_server.replication.lease_state import LeaseState

_IN_SYNC_BACKUP = "shardwell/in-step"
_HANDED_OVER_BY = "shardwell/handed-over-by"
_RECORDS = "shardwell/records"
_TIMEOUT_S = 2


class KubernetesLease:
    """The Lease `name` in the namespace of KUBECONFIG, or else of the pod's service account."""

    def __init__(self, name: str, duration_s: int) -> None:
        self.duration_s = duration_s
        self._name = name
        try:
            # Never fall back to ~/.kube/config, which may point at an unrelated cluster.
            file = os.environ.get("KUBECONFIG")
            config = KubeConfig.from_file(file) if file else KubeConfig.from_service_account()
            self._client = AsyncClient(config, trust_env=False)
        except ConfigError as error:
            raise InvalidInputError(
                f"--lease needs a service account or KUBECONFIG: {error}"
            ) from None

    async def read(self) -> LeaseState | None:
        async with _api_call():
            try:
                return _state_of(await self._client.get(Lease, self._name))
            except ApiError as error:
                if error.status.code != 404:
                    raise
                return None

    async def compare_and_swap(self, state: LeaseState) -> LeaseState | None:
        now = datetime.now(UTC)
        # The API requires fractional seconds, which are left out of the text if they are zero.
        now = now.replace(microsecond=now.microsecond or 1)
        lease = Lease(
            metadata=ObjectMeta(
                name=self._name,
                resourceVersion=state.version,
                labels={"app.kubernetes.io/name": "shardwell"},
                annotations={
                    _IN_SYNC_BACKUP: state.in_sync_backup,
                    _HANDED_OVER_BY: state.handed_over_by,
                    _RECORDS: str(state.records),
                },
            ),
            spec=LeaseSpec(
                holderIdentity=state.holder,
                leaseDurationSeconds=self.duration_s,
                leaseTransitions=state.term,
                renewTime=now,
            ),
        )
        async with _api_call():
            try:
                write = self._client.replace if state.version else self._client.create
                return _state_of(await write(lease))
            except ApiError as error:
                if error.status.code not in (404, 409):  # deleted, or changed by another
                    raise
                return None

    async def close(self) -> None:
        await self._client.close()


def _state_of(lease: Lease) -> LeaseState:
    metadata, spec = lease.metadata or ObjectMeta(), lease.spec or LeaseSpec()
    annotations = metadata.annotations or {}
    return LeaseState(
        holder=spec.holderIdentity or "",
        in_sync_backup=annotations.get(_IN_SYNC_BACKUP, ""),
        term=spec.leaseTransitions or 0,
        version=metadata.resourceVersion,
        handed_over_by=annotations.get(_HANDED_OVER_BY, ""),
        records=int(annotations.get(_RECORDS, 0)),
    )


@asynccontextmanager
async def _api_call() -> AsyncIterator[None]:
    """Limit a call's time, and turn any failure into UnavailableError: its outcome is unknown."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            yield
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise UnavailableError(f"the Kubernetes API did not answer: {cause[:300]}") from error
