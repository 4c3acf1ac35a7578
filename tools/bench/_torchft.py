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
def lighthouse(replicas_min: int = 1) -> Iterator[str]:
    """Yields its address. By default it goes on with whoever is there, as Starling does."""
    _confine()
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(bind=f"{LOOPBACK}:0", min_replicas=replicas_min, join_timeout_ms=1000)
    try:
        yield f"http://{LOOPBACK}:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


def _manager(parts: dict[str, Any], name: str, address: str, seconds: int, **more: bool) -> Any:  # noqa: ANN401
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

    def load(states: dict[str, Any]) -> None:
        for key, part in parts.items():
            part.load_state_dict(states[key])

    limit = timedelta(seconds=seconds)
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
        **more,
    )
    manager.kept_store = store
    return manager


def streaming_diloco(model: Any, optimizer: Any, name: str, address: str, local_steps: int) -> Any:  # noqa: ANN401
    """A context for the loop: four fragments, the longest delay there is, and a plain mean."""
    parts = {"model": model, "optimizer": optimizer}
    manager = _manager(parts, name, address, 120, use_async_quorum=False, init_sync=False)
    import torch
    from torchft.local_sgd import DiLoCo

    fragments = [torch.nn.ParameterList() for _ in range(4)]
    size, before = sum(own.numel() for own in model.parameters()), 0
    for own in model.parameters():
        fragments[4 * before // size].append(own)
        before += own.numel()
    outer = [torch.optim.SGD(own.parameters(), 1) for own in fragments]
    overlap = {"fragment_sync_delay": local_steps // 4 - 1, "fragment_update_alpha": 0.5}
    return DiLoCo(manager, fragments, optimizer, outer, local_steps, pin_memory=False, **overlap)


def replica(model: Any, optimizer: Any, name: str, address: str) -> tuple[Any, Any, Any]:  # noqa: ANN401
    """The manager, a function that waits for the gradients' means, and the wrapped optimizer."""
    seconds = 10  # Starling's default timeout.
    manager = _manager({"model": model, "optimizer": optimizer}, name, address, seconds)
    import torchft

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
