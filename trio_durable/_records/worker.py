"""What a worker says about itself, for operators."""

import msgspec

from .execution import Route

PROFILE = b"V"  # + worker
DEATH = b"D"  # + time + worker


class WorkerProfile(msgspec.Struct, array_like=True, frozen=True, kw_only=True, gc=False):
    """Where a worker runs and what it serves. It may outlive the worker for a while."""

    name: str
    host: str
    pid: int
    started_at: float
    concurrency: int
    routes: tuple[Route, ...]


class Death(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A worker that ended without saying so, and when another found that out."""

    profile: WorkerProfile
    at: float


decode_death = msgspec.msgpack.Decoder(Death).decode
decode_worker_profile = msgspec.msgpack.Decoder(WorkerProfile).decode
