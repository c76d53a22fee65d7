"""Processes as ranks, with no launcher."""

from lockstep import _core


class Job:
    """This process's place among `world_size`, each of which is one rank of an `LLM`.

    All make theirs in any order, and it returns when all have. `master_addr` is rank 0's host.
    Unless that is a loopback address they need one secret `token`, or else LOCKSTEP_JOB_TOKEN.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        master_addr: str = "127.0.0.1",
        master_port: int = 29501,
        *,
        token: str | None = None,
        timeout: float = 600,
    ) -> None:
        fields: dict[str, object] = dict(locals())
        del fields["self"]
        self._joined = _core.Job(fields)
        self.rank = rank
        self.world_size = world_size
