"""Where torchrun starts a check for each rank, lets those end with one verdict."""

import datetime
import os
import pickle
import socket
import time
from typing import Any

import torch.distributed

# A rank that fails leaves the others waiting in a collective, so they may never come.
_SECONDS_AFTER_A_FAILURE = 10
_FOR_EVER = datetime.timedelta(days=365)


class Ranks:
    """They meet in the store of torchrun's agent, which outlives the script's process group."""

    def __init__(self) -> None:
        environment = os.environ
        is_job = environment.get("WORLD_SIZE", "1") != "1" and "RANK" in environment
        self.rank = int(environment["RANK"]) if is_job else 0
        self.count = int(environment["WORLD_SIZE"]) if is_job else 1
        self.is_on_one_machine = environment.get("LOCAL_WORLD_SIZE", str(self.count)) == str(
            self.count
        )
        self.topics = ""
        """What the next topics begin with, so that each GPU of a list has its own."""
        self.address: str | None = None
        if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            attempt = environment.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.address = f"{environment['MASTER_ADDR']}/{environment['MASTER_PORT']}/{attempt}"
        self._store: Any = None

    @property
    def can_meet(self) -> bool:
        return self.count > 1 and self.address is not None

    def gather(self, topic: str, value: Any, has_failed: bool) -> dict[int, Any]:
        """By rank, and the same on all that came. After a failure, some may be missing."""
        if not self.can_meet:
            return {self.rank: value}
        store, topic = self._connected(), self.topics + topic
        store.set(f"{topic}/{self.rank}", pickle.dumps(value))
        deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        while not store.check([topic]):
            keys = {rank: f"{topic}/{rank}" for rank in range(self.count)}
            came = [rank for rank, key in keys.items() if store.check([key])]
            if len(came) == self.count or (has_failed and time.monotonic() > deadline):
                store.compare_set(topic, "", ",".join(map(str, came)))
            time.sleep(0.02)
        came = list(map(int, store.get(topic).split(b",")))
        return {rank: pickle.loads(store.get(f"{topic}/{rank}")) for rank in came}

    def share(self, topic: str, value: Any) -> Any:
        """One rank gives the value, and the others give None and wait for it."""
        if not self.can_meet:
            return value
        store, topic = self._connected(), self.topics + topic
        if value is not None:
            store.set(topic, pickle.dumps(value))
        # Not one long wait, which would be deaf to Ctrl-C.
        while not store.check([topic]):
            time.sleep(0.05)
        return pickle.loads(store.get(topic))

    def own_store(self) -> dict[str, str]:
        """The variables that keep a run from finding the addresses of the one before."""
        if not self.can_meet:
            return {}
        with socket.create_server(("", 0)) as probe:
            own = probe.getsockname()[1] if self.rank == 0 else None
        return {"TORCHELASTIC_USE_AGENT_STORE": "", "MASTER_PORT": str(self.share("port", own))}

    def _connected(self) -> Any:
        if self._store is None:
            dist: Any = torch.distributed
            host, port, prefix = str(self.address).split("/", 2)
            store = dist.TCPStore(host, int(port), is_master=False, timeout=_FOR_EVER)
            self._store = dist.PrefixStore(f"amp_regress/{prefix}", store)
        return self._store
