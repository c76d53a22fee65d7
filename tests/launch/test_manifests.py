"""Runs the containers of launch/kubernetes/ as processes, with a tiny model on loopback."""

import contextlib
import re
import signal
import socket

import pytest
import yaml

from tests.launch.server.bodies import COMPLETIONS, ENDLESS
from tests.support.program import ROOT, started
from tests.support.server import PATIENCE, Server

SECRETS = {"api-key": "key", "job-token": "a token of some length"}
KEY = {"x-api-key": SECRETS["api-key"]}


def objects(name):
    documents = yaml.safe_load_all((ROOT / "launch/kubernetes" / name).read_text())
    return {each["kind"]: each for each in documents}


DEPLOYMENT, SET = objects("deployment.yaml"), objects("leader-worker-set.yaml")
REPLICA = DEPLOYMENT["Deployment"]["spec"]["template"]
GROUP = SET["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
LEADER, WORKER = GROUP["leaderTemplate"], GROUP["workerTemplate"]


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def flag(pod, name):
    (value,) = (each for each in container_of(pod)["args"] if each.startswith(f"--{name}="))
    return int(value.partition("=")[2])


def as_a_kubelet_starts(pod, model, **variables):
    """The words and the environment."""
    container = container_of(pod)
    for each in container["env"]:
        source = each["valueFrom"]["secretKeyRef"]
        if not source.get("optional"):
            variables[each["name"]] = SECRETS[source["key"]]
    words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], each) for each in container["args"]]
    return [words[0], model, *words[2:], "--host=127.0.0.1"], variables


def statuses(server, pod):
    probes = [container_of(pod)[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    return [server.request(probe["httpGet"]["path"]).status for probe in probes]


def assert_drains(server, pod):
    assert statuses(server, pod) == [200, 200, 200]
    server.json(COMPLETIONS, {"prompt": "Hi"}, status=401)
    short = ENDLESS | {"n": 1, "max_tokens": 100, "stream": True}
    with (
        server.request(COMPLETIONS, ENDLESS | {"n": 1, "stream": True}, KEY),
        server.request(COMPLETIONS, short, KEY) as reply,
    ):
        server.process.terminate()
        server.wait_for_log("drain")
        assert statuses(server, pod) == [503, 503, 200]
        assert len(list(reply.events())) == short["max_tokens"]
    assert server.wait() == 0


@pytest.mark.parametrize(("pod", "others"), [(REPLICA, DEPLOYMENT), (LEADER, SET)])
def test_the_numbers_and_names_agree(pod, others):
    container, service = container_of(pod), others["Service"]["spec"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports[service["ports"][0]["targetPort"]] == flag(pod, "port")
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    assert not service["selector"].items() <= WORKER["metadata"]["labels"].items()
    assert container["resources"]["limits"]["nvidia.com/gpu"] == flag(pod, "tensor-parallel-size")
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    for each in (pod, WORKER):
        assert each["spec"]["terminationGracePeriodSeconds"] > pause + flag(pod, "shutdown-timeout")


def test_a_replica_of_the_deployment(tiny_model):
    words, env = as_a_kubelet_starts(REPLICA, tiny_model)
    with Server(None, words=words, env=env, processes=0) as server:
        assert_drains(server, REPLICA)


def test_a_group_of_the_leader_worker_set(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--master-port", probe.getsockname()[1]]
    group = {"LWS_GROUP_SIZE": str(GROUP["size"]), "LWS_LEADER_ADDRESS": "127.0.0.1"}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(1, GROUP["size"]):
            words, env = as_a_kubelet_starts(
                WORKER, tiny_model, **group, LWS_WORKER_INDEX=str(index)
            )
            workers.append(stack.enter_context(started(*words, *flags, "--threads", 1, env=env)))
            stack.callback(workers[-1].kill)
        words, env = as_a_kubelet_starts(LEADER, tiny_model, **group, LWS_WORKER_INDEX="0")
        with Server(None, *flags, words=words, env=env, processes=0) as server:
            assert f"on {GROUP['size'] * flag(LEADER, 'tensor-parallel-size')} ranks" in server.log
            # The workers get theirs at once, while the leader's waits for its pause.
            for worker in workers:
                worker.send_signal(signal.SIGTERM)
            assert_drains(server, LEADER)
        assert [worker.wait(PATIENCE) for worker in workers] == [0] * len(workers)
