"""torchft's fault-tolerant all-reduce, kept on loopback and with its telemetry off."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from http.server import ThreadingHTTPServer
from typing import Any

LOOPBACK = "127.0.0.1"


def _confine() -> None:
    os.environ.update(
        TORCHFT_USE_OTEL="false", RUST_LOG="error", no_proxy=LOOPBACK, NO_PROXY=LOOPBACK
    )
    socket.gethostname = lambda: LOOPBACK  # It tells its peers this name.


@contextlib.contextmanager
def lighthouse() -> Iterator[str]:
    """Yields its address. It goes on with whoever is there, as Starling does."""
    _confine()
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(bind=f"{LOOPBACK}:0", min_replicas=1, join_timeout_ms=1000)
    try:
        yield f"http://{LOOPBACK}:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


def replica(model: Any, optimizer: Any, name: str, address: str) -> tuple[Any, Any, Any]:  # noqa: ANN401
    """The manager, a function that waits for the gradients' means, and the wrapped optimizer."""
    _confine()
    import torch.distributed as dist
    import torchft
    from torchft.checkpointing import http_transport

    # It has no option to keep these two from listening on every interface.
    manager_server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **own: manager_server(**own | {"bind": f"{LOOPBACK}:0"})
    http_transport._IPv6HTTPServer = lambda _, handler: ThreadingHTTPServer((LOOPBACK, 0), handler)
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    parts = {"model": model, "optimizer": optimizer}

    def load(states: dict[str, Any]) -> None:
        for key, part in parts.items():
            part.load_state_dict(states[key])

    limit = timedelta(seconds=10)  # Starling's default timeout.
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=limit),
        state_dict=lambda: {key: part.state_dict() for key, part in parts.items()},
        load_state_dict=load,
        min_replica_size=1,
        replica_id=name,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=port,
        lighthouse_addr=address,
        hostname=LOOPBACK,
        timeout=limit,
    )
    manager.kept_store = store
    # Its DistributedDataParallel fails an assertion when a peer dies, so hooks do that one's work.
    pending: list[Any] = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda own: pending.append(manager.allreduce(own.grad))
        )

    def await_means() -> None:
        while pending:
            pending.pop().wait()

    return manager, await_means, torchft.Optimizer(manager, optimizer)
