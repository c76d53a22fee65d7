"""Batch throughput of two pipeline stages on two cores, over that of one stage on one.

chrt -r 1 python -m tests.bench.stages [--batch-size N] [--input-len N] [--output-len N] [--gloo]

The stages are MPI processes, or with --gloo nodes. They talk over TCP, in a network namespace of
their own, where a relay holds every packet for 1 ms.
That takes root. It fails if the ratio is below 1.6.
"""

import argparse
import fcntl
import json
import os
import secrets
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from tests.support.program import MPIRUN, command

GOAL = 1.6
DELAY = 0.001
ADDRESS = "10.9.0.1"
MODEL = Path(__file__).with_name("smollm2-135m")
TUNSETIFF, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
# Packets for the namespace's own address leave by way of the relay, and not the loopback device.
NETWORK = f"""
ip link set lo up
ip address add {ADDRESS}/24 dev relay
ip link set relay mtu 65000 txqueuelen 10000 up
echo 1 > /proc/sys/net/ipv4/conf/relay/accept_local
echo 0 | tee /proc/sys/net/ipv4/conf/relay/rp_filter > /proc/sys/net/ipv4/conf/all/rp_filter
ip route add {ADDRESS} dev relay table 7
ip rule add pref 10 iif lo to {ADDRESS} ipproto tcp table 7
ip rule add pref 20 table local
ip rule del pref 0
"""
OVER_THE_RELAY = {
    "LOCKSTEP_SHARED_MEMORY": "0",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "relay",
}


class Relay(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes = 0
        self.device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self.device, TUNSETIFF, struct.pack("16sH", b"relay", TUN_WITHOUT_HEADERS))
        subprocess.run(["sh", "-ec", NETWORK], check=True)
        self.start()

    def run(self) -> None:
        if os.sched_getscheduler(0) == os.SCHED_RR:  # It must not wait for a rank's turn to end.
            os.sched_setparam(0, os.sched_param(os.sched_getparam(0).sched_priority + 1))
        held: deque[tuple[float, bytes]] = deque()
        while True:
            wait = max(held[0][0] - time.monotonic(), 0) if held else None
            if select.select([self.device], [], [], wait)[0]:
                held.append((time.monotonic() + DELAY, os.read(self.device, 1 << 16)))
            while held and held[0][0] <= time.monotonic():
                self.bytes += os.write(self.device, held.popleft()[1])


def round_trip() -> float:
    with socket.create_server((ADDRESS, 0)) as server:
        start = time.monotonic()
        with socket.create_connection(server.getsockname(), timeout=5):
            return time.monotonic() - start


def run_under_mpi(words: list[str], cores: list[int]) -> bytes:
    ranks = [w for core in cores for w in (":", "-np", "1", "taskset", "-c", str(core), *words)]
    env = os.environ | OVER_THE_RELAY
    return subprocess.check_output([*MPIRUN, *ranks[1:]], env=env, timeout=600)


def run_as_nodes(words: list[str], cores: list[int]) -> bytes:
    words = [*words, f"--nnodes={len(cores)}", f"--master-addr={ADDRESS}"]
    nodes = [
        ["taskset", "-c", str(core), *words, f"--node-rank={n}"] for n, core in enumerate(cores)
    ]
    env = os.environ | OVER_THE_RELAY | {"LOCKSTEP_JOB_TOKEN": secrets.token_hex()}
    others = [subprocess.Popen(node, env=env) for node in nodes[1:]]
    try:
        return subprocess.check_output(nodes[0], env=env, timeout=600)
    finally:
        for other in others:
            other.kill()


def throughput(cores: list[int], sizes: argparse.Namespace, gloo: bool) -> float:
    """In tokens of prompts and answers a second, with a stage on each of the cores."""
    words = command("bench", MODEL, "--load-format", "dummy", "--skip-tokenizer-init", "--json")
    words += ["--device", "cpu", "--threads", "1", "-pp", str(len(cores))]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in vars(sizes).items()]
    result = json.loads((run_as_nodes if gloo else run_under_mpi)(words, cores))
    print(f"prompts: {result['prefill_seconds']:.2f} s, answers: {result['decode_seconds']:.2f} s")
    tokens = sizes.batch_size * (sizes.input_len + sizes.output_len)
    return float(tokens / (result["prefill_seconds"] + result["decode_seconds"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--gloo", action="store_true")
    sizes = parser.parse_args()
    gloo = vars(sizes).pop("gloo")
    if os.environ.get("STAGES_NAMESPACE") != "1":
        again = ["unshare", "--net", sys.executable, "-m", "tests.bench.stages", *sys.argv[1:]]
        sys.exit(subprocess.call(again, env=os.environ | {"STAGES_NAMESPACE": "1"}))
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("two stages need two cores")
    relay = Relay()
    print(f"a round trip takes {1000 * round_trip():.1f} ms")
    one, two = throughput(cores[:1], sizes, gloo), throughput(cores[:2], sizes, gloo)
    print(f"1 stage: {one:.0f} tokens/s; 2 stages: {two:.0f} tokens/s; ratio {two / one:.2f}")
    print(f"the relay carried {relay.bytes / 1e6:.1f} MB")
    sys.exit(0 if two >= GOAL * one else f"the goal is {GOAL}")


if __name__ == "__main__":
    main()
