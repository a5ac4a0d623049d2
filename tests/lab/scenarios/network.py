"""One work queue, healthy and with a double ack, captured in different network topologies.

    client 192.0.2.10 --- 192.0.2.1 [router] bridge 172.17.0.1 --- 172.17.0.2 broker

The client and the router each have a new network namespace. The broker is in the recorder's namespace.
"""

import os
import select
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from recorder import URL, CaptureConfig, get_namespace_prefix, require_namespace
from scenarios.programs import GO, V4_2, register_client_scenario

CLIENT_NAMESPACE = f"rec-client-{os.getpid()}"
ROUTER_NAMESPACE = f"rec-router-{os.getpid()}"
LINKS = [
    (CLIENT_NAMESPACE, "eth0"),
    (ROUTER_NAMESPACE, "eth0"),
    (ROUTER_NAMESPACE, "veth0"),
    (ROUTER_NAMESPACE, "bridge0"),
    (None, "rec0"),
]
NAT_RULES = """table ip lab {
    chain before { type nat hook prerouting priority -100; tcp dport 5672 dnat to 172.17.0.2; }
    chain after { type nat hook postrouting priority 100; oifname bridge0 masquerade; }
}"""
PACKET_LOSS_RULES = """table ip loss {
    chain forwarded { type filter hook forward priority 0; ip length > 64 numgen inc mod 13 == 12 drop; }
}"""
# The broker listens only on loopback addresses.
LOOPBACK_DNAT_RULES = """table ip lab {
    chain before { type nat hook prerouting priority -100; iifname rec0 tcp dport 5672 dnat to 127.0.0.1; }
}"""


def run_in_namespace(namespace, command, stdin=None):
    subprocess.run(
        [*get_namespace_prefix(namespace), *command.split()], input=stdin, text=True, check=True, stdout=subprocess.PIPE
    )


@contextmanager
def create_routed_network(rules=NAT_RULES, offload=False):
    """Creates the topology with the router's nftables `rules`. `offload` leaves TSO and GSO enabled."""
    require_namespace()
    with ExitStack() as stack:
        for namespace in (CLIENT_NAMESPACE, ROUTER_NAMESPACE):
            run_in_namespace(None, f"ip netns add {namespace}")
            stack.callback(run_in_namespace, None, f"ip netns delete {namespace}")
        run_in_namespace(ROUTER_NAMESPACE, f"ip link add eth0 type veth peer eth0 netns {CLIENT_NAMESPACE}")
        run_in_namespace(None, f"ip link add rec0 type veth peer veth0 netns {ROUTER_NAMESPACE}")
        stack.callback(run_in_namespace, None, "ip link delete rec0")
        run_in_namespace(ROUTER_NAMESPACE, "ip link add bridge0 type bridge")
        run_in_namespace(ROUTER_NAMESPACE, "ip link set veth0 master bridge0")
        for namespace, link in LINKS:
            if not offload:
                run_in_namespace(namespace, f"ethtool -K {link} tso off gso off")
            run_in_namespace(namespace, f"ip link set {link} up")
        run_in_namespace(CLIENT_NAMESPACE, "ip address add 192.0.2.10/24 dev eth0")
        run_in_namespace(ROUTER_NAMESPACE, "ip address add 192.0.2.1/24 dev eth0")
        run_in_namespace(ROUTER_NAMESPACE, "ip address add 172.17.0.1/24 dev bridge0")
        run_in_namespace(None, "ip address add 172.17.0.2/24 dev rec0")
        run_in_namespace(ROUTER_NAMESPACE, "sysctl net.ipv4.ip_forward=1")
        run_in_namespace(None, "sysctl net.ipv4.conf.rec0.route_localnet=1")
        run_in_namespace(ROUTER_NAMESPACE, "nft -f -", rules)
        run_in_namespace(None, "nft -f -", LOOPBACK_DNAT_RULES)
        stack.callback(run_in_namespace, None, "nft delete table ip lab")
        time.sleep(1.5)  # A new bridge does not forward packets immediately.
        yield


@contextmanager
def run_proxy():
    """Runs a userland TCP proxy on 127.0.0.2 that opens one broker connection per client connection."""

    def relay_connection(client):
        with client, socket.create_connection(("127.0.0.1", 5672)) as broker, suppress(ConnectionError):
            for endpoint in (client, broker):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for endpoint in select.select([client, broker], [], [])[0]:
                    if not (data := endpoint.recv(65536)):
                        return
                    destination = broker if endpoint is client else client
                    destination.sendall(data)

    def accept_connections(listener):
        with suppress(OSError):
            while True:
                threading.Thread(target=relay_connection, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.2", 5672)) as listener:
        threading.Thread(target=accept_connections, args=[listener], daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def register_scenario_pair(
    name,
    about,
    message_count=12,
    padding_length=0,
    host="192.0.2.1",
    namespace=CLIENT_NAMESPACE,
    check_fault_packet=False,
    **options,
):
    """Registers NAME-healthy-work-queue and NAME-double-ack.

    Set `check_fault_packet` only if the second ack appears in exactly one packet of the capture.
    """
    for suffix, ack_mode, outcome, expected in [
        ("healthy_work_queue", "once", "each is acked once", {}),
        ("double_ack", "twice", "the last is acked twice", {"must": ["double-ack"]}),
    ]:
        if check_fault_packet and ack_mode == "twice":
            expected["fault_frame"] = ("basic.ack", -1)
        run_scenario = partial(
            GO.run,
            "orders",
            str(message_count),
            str(padding_length),
            ack_mode,
            url=URL.replace("127.0.0.1", host),
            namespace=namespace,
        )
        run_scenario.__name__ = f"{name}_{suffix}"
        run_scenario.__doc__ = f"{message_count} messages with ids are published and consumed, and {outcome}. {about}"
        register_client_scenario(GO, V4_2, group="network", **expected, **options)(run_scenario)


register_scenario_pair(
    "nat",
    """They cross DNAT, masquerade and a bridge, and `tcpdump -i any` on the router sees each packet three times,
    under two pairs of addresses. The counts are those of one copy.""",
    setup=create_routed_network,
    capture_config=CaptureConfig("any", ROUTER_NAMESPACE, count_filter="amqp && ip.src == 192.0.2.0/24"),
)
register_scenario_pair(
    "proxy",
    "They cross a userland TCP proxy, and both of its legs are captured.",
    host="127.0.0.2",
    namespace=None,
    setup=run_proxy,
    count_frames=False,
)
register_scenario_pair(
    "loss",
    "A router drops every thirteenth packet that holds data, and TCP sends it again. Captured at the client.",
    message_count=16,
    padding_length=2000,
    setup=partial(create_routed_network, NAT_RULES + "\n" + PACKET_LOSS_RULES),
    capture_config=CaptureConfig("eth0", CLIENT_NAMESPACE),
)
register_scenario_pair(
    "offload",
    "Each is 130 kB, and segmentation offload is on, so the capture holds segments far over the MTU.",
    message_count=2,
    padding_length=130_000,
    check_fault_packet=True,
    setup=partial(create_routed_network, offload=True),
    capture_config=CaptureConfig("eth0", CLIENT_NAMESPACE, snaplen=262144),
)
