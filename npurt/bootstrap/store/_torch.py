"""The store of `torchrun`: the `TCPStore` that its agent serves on `MASTER_PORT`."""

from __future__ import annotations

import datetime
import hashlib
import secrets
from typing import Any

from npurt.bootstrap._launchers import Address
from npurt.bootstrap.store._store import Deadline, Store
from npurt.errors import CommError, ConfigError


class TorchStore(Store):
    """A store over torch's key-value store.

    Keys outlive a restart of the ranks, so a fixed key could hold the data of an earlier run. Instead, each rank
    posts a random nonce, and rank 0 replies under that nonce. The rank then acknowledges under a hash of the data,
    which tells rank 0 that the nonce which it answered was not itself stale.
    """

    def __init__(self, rank: int, size: int, address: Address) -> None:
        super().__init__(rank, size)
        self._address = address

    def broadcast(self, data: bytes, timeout: float) -> bytes:
        deadline = Deadline(self.describe_call(), timeout)
        client = self._connect(timeout)
        if self.rank != 0:
            data = self._fetch(client, deadline)
        client.set(_acknowledgement_key(data, self.rank), "")
        if self.rank == 0:
            self._serve(client, data, deadline)
        return data

    def _connect(self, timeout: float) -> Any:
        try:
            from torch.distributed import TCPStore
        except ImportError as error:
            raise ConfigError(f"torchrun's agent holds MASTER_PORT, but torch cannot be imported: {error}") from error
        try:
            return TCPStore(*self._address, is_master=False, timeout=datetime.timedelta(seconds=min(timeout, 3600)))
        except RuntimeError as error:
            raise CommError(
                f"{self.describe_call()} cannot reach torchrun's store at {self._address}: {error}"
            ) from error

    def _fetch(self, client: Any, deadline: Deadline) -> bytes:
        nonce = secrets.token_hex(16)
        client.set(_request_key(self.rank), nonce)
        for _ in deadline.attempts([0]):
            if client.check([_reply_key(nonce)]):
                break
        data: bytes = client.get(_reply_key(nonce))
        return data

    def _serve(self, client: Any, data: bytes, deadline: Deadline) -> None:
        missing = set(range(1, self.size))
        for _ in deadline.attempts(missing):
            for rank in sorted(missing):
                if client.check([_acknowledgement_key(data, rank)]):
                    missing.remove(rank)
                elif client.check([_request_key(rank)]):
                    nonce = client.get(_request_key(rank)).decode()
                    client.set(_reply_key(nonce), data)
            if not missing:
                return


def _request_key(rank: int) -> str:
    return f"npurt/question/{rank}"


def _reply_key(nonce: str) -> str:
    return f"npurt/answer/{nonce}"


def _acknowledgement_key(data: bytes, rank: int) -> str:
    return f"npurt/receipt/{hashlib.sha256(data).hexdigest()}/{rank}"
