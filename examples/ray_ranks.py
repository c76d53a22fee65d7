"""One engine whose ranks are Ray actors, on whichever hosts Ray finds room. It needs no MPI.

python ray_ranks.py MODEL PROMPT... [-tp N] [-pp N] [--gpus]

It joins the cluster that RAY_ADDRESS names, or else starts one on this host.
"""

import argparse
import json
import secrets
import socket
from typing import Any

import lockstep
import ray


class Rank:
    def meeting_place(self) -> tuple[str, int]:
        """This host's address, and a port that is free on it."""
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as probe:
            return host, probe.getsockname()[1]

    def load(self, model: str, place: dict[str, Any], flags: dict[str, Any]) -> None:
        """Returns once every rank has called it, and the model is loaded."""
        self.llm = lockstep.LLM(model, job=lockstep.Job(**place), **flags)

    def follow(self) -> None:
        """For the ranks other than 0: computes until rank 0 stops."""
        self.llm.follow()

    def generate(self, prompts: list[str]) -> list[str]:
        greedy = lockstep.SamplingParams(temperature=0, max_tokens=16)
        return [each.outputs[0].text for each in self.llm.generate(prompts, greedy, use_tqdm=False)]

    def stop(self) -> None:
        del self.llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("-tp", type=int, default=2, help="ranks in each stage")
    parser.add_argument("-pp", type=int, default=1, help="stages")
    parser.add_argument("--threads", type=int, default=1, help="cores for each rank")
    parser.add_argument("--gpus", action="store_true", help="give each rank a GPU")
    args = parser.parse_args()

    ray.init(include_dashboard=False)
    count, share = args.tp * args.pp, {"CPU": args.threads, "GPU": int(args.gpus)}
    # All the ranks get their places or none does, since a part of a job can only wait.
    group = ray.util.placement_group([share] * count, strategy="PACK")
    if not group.wait(timeout_seconds=60):
        parser.error(f"the cluster has no room for {count} ranks with {share} each")
    actor = ray.remote(num_cpus=share["CPU"], num_gpus=share["GPU"])(Rank)
    within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    ranks = [actor.options(scheduling_strategy=within(group, i)).remote() for i in range(count)]
    first, *others = ranks

    host, port = ray.get(first.meeting_place.remote())
    job = {"world_size": count, "master_addr": host, "master_port": port}
    job["token"] = secrets.token_hex()
    flags = {"pipeline_parallel_size": args.pp, "threads": args.threads}
    flags["device"] = "cuda" if args.gpus else "cpu"
    ray.get([ranks[i].load.remote(args.model, job | {"rank": i}, flags) for i in range(count)])

    following = [rank.follow.remote() for rank in others]
    for text in ray.get(first.generate.remote(args.prompts)):
        print(json.dumps(text))
    ray.get([first.stop.remote(), *following])


if __name__ == "__main__":
    main()
