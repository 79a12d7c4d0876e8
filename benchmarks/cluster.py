"""Several hosts on one Linux machine: each is a process in a network namespace, behind a link of limited rate.

It needs root, iproute2 and util-linux. The namespaces have no names, so they end with their processes.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax

RANK, IN_SWITCH = "CLUSTER_RANK", "CLUSTER_SWITCH"
# What TCP, IP and Ethernet add to each packet, and so to each segment of 1,448 bytes on a link.
HEADERS = 66
FRAMING = 1 + HEADERS / 1448


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def join(hosts, devices, megabits):
    """Run this script again on each host. Only there does the call return, with JAX connected to the others."""
    if IN_SWITCH not in os.environ:
        direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv], direct | {IN_SWITCH: "1"})
    if RANK not in os.environ:
        sys.exit(_serve_as_switch(hosts))
    rank = int(os.environ[RANK])
    print(flush=True)
    input()  # the switch has plugged our link in
    socket.sethostname(address := f"192.168.50.{rank + 1}")  # which is where JAX's CPU transport listens
    shell(f"""
        ip link set lo up; ip link set uplink up; ip address add {address}/24 dev uplink
        tc qdisc add dev uplink root tbf rate {megabits}mbit burst 64kb latency 2s
    """)
    jax.config.update("jax_num_cpu_devices", devices // hosts)
    jax.distributed.initialize("192.168.50.1:29500", hosts, rank)


def _serve_as_switch(hosts):
    shell("ip link add switch0 up type bridge")
    command, processes = ["unshare", "--net", "--uts", sys.executable, *sys.argv], []
    try:
        for rank in range(hosts):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes.append(host := subprocess.Popen(command, env=os.environ | {RANK: str(rank)}, **pipes))
            host.stdout.readline()
            shell(f"ip link add port{rank} master switch0 up type veth peer name uplink netns {host.pid}")
            print(file=host.stdin, flush=True)
        for line in processes[0].stdout:
            if line.strip() and "Gloo" not in line and "peer ranks" not in line:
                print(line, end="", flush=True)
        return processes[0].wait()
    finally:
        for host in processes:
            host.kill()


def bytes_received():
    """By this host's interface so far, without headers. It can count several segments as one packet."""
    counters = dict(line.strip().split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    size, packets = map(int, counters["uplink"].split()[:2])
    return size - HEADERS * packets
