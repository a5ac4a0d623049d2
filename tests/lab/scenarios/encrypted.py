"""TLS scenarios. NAME.keys is the client's key log. The broker's listener selects the version and cipher suite."""

import os
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pika

from recorder import URL, register_scenario, run_rabbitmqctl
from scenarios.acks import double_ack
from scenarios.programs import GO, V4_2, register_client_scenario
from scenarios.support import (
    PIKA,
    create_connection,
    create_tls_options,
    fill_queue,
    open_connection,
    publish_messages,
    receive_delivery,
    receive_tags,
    start_consumer,
)

STATE_DIRECTORY = Path(os.environ.get("LAB_STATE", ""))
TLS_URL = URL.replace("amqp:", "amqps:").replace("5672", "5671")
OPENSSL = f"{PIKA} over {' '.join(ssl.OPENSSL_VERSION.split()[:2])}"
GO_TLS = f"{GO.label} over Go 1.19 crypto/tls"
EXPECT_DOUBLE_ACK = {"must": ["double-ack"], "fault_frame": ("basic.ack", -1)}
# Erlang ssl options for the listener.
TLS12_ONLY = "{versions, ['tlsv1.2']}"
TLS13_ONLY = "{versions, ['tlsv1.3']}"
SESSION_TICKETS = "{session_tickets, stateful}"
# tshark display filters.
SERVER_HELLO = "tls.handshake.type == 2"
TLS13_RESUMPTION = f"{SERVER_HELLO} && tls.handshake.extensions.psk.identity.selected"
HELLO_RETRY_REQUEST = f"{SERVER_HELLO} && tls.handshake.extensions_key_share_selected_group"


def restart_tls_listener(*options):
    """Restarts the TLS listener. The Erlang ssl `options` override the configured options of the same name."""
    run_rabbitmqctl(
        "eval",
        f"""Address = {{"127.0.0.1", 5671}}, rabbit_networking:stop_tcp_listener(Address),
        Options = lists:ukeysort(1, [{", ".join(options)}] ++ rabbit_networking:ensure_ssl()),
        ok = rabbit_networking:start_ssl_listener(Address, Options, 1).""",
    )


@contextmanager
def override_tls_listener(*options):
    """Applies the Erlang ssl `options` to the TLS listener for the duration of the `with` block."""
    restart_tls_listener(*options)
    try:
        yield
    finally:
        restart_tls_listener()


def register_tls_scenario(client, *listener_options, **options):
    """Like `register_client_scenario`, but applies `listener_options` to the TLS listener during the capture."""
    return register_client_scenario(
        client, V4_2, group="tls", setup=partial(override_tls_listener, *listener_options), **options
    )


def build_cipher_option(suite):
    """Returns the Erlang ssl option that enables only the cipher suite `suite`."""
    return f'{{ciphers, [ssl:str_to_suite("{suite}")]}}'


def build_cipher_filter(suite_id):
    """Returns a display filter for a ServerHello that selects the cipher suite `suite_id`."""
    return f"{SERVER_HELLO} && tls.handshake.ciphersuite == {suite_id:#x}"


class ResumingContext(ssl.SSLContext):
    """An SSL context that offers `session` for resumption, which pika has no option for."""

    session = None

    def wrap_socket(self, *arguments, **options):
        self.last_socket = super().wrap_socket(*arguments, session=self.session, **options)
        return self.last_socket


def create_tls_parameters(context_class=ssl.SSLContext):
    """Returns pika connection parameters that write the key log and accept the listener's TLS version."""
    context = context_class(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(STATE_DIRECTORY / "cert.pem")
    context.set_ciphers("DEFAULT")
    context.keylog_filename = os.environ["LAB_KEYLOG"]
    return {"ssl_options": pika.SSLOptions(context, "localhost"), "port": 5671}


@register_scenario(PIKA, group="tls", **EXPECT_DOUBLE_ACK)
def tls13_double_ack():
    """The double ack, inside TLS 1.3."""
    double_ack(ssl_options=create_tls_options(ssl.TLSVersion.TLSv1_3), port=5671)


@register_scenario(PIKA, group="tls", **EXPECT_DOUBLE_ACK)
def tls12_double_ack():
    """The double ack, inside TLS 1.2 with AES-GCM."""
    double_ack(ssl_options=create_tls_options(ssl.TLSVersion.TLSv1_2, "ECDHE-RSA-AES128-GCM-SHA256"), port=5671)


for name, version, suite, suite_id in [
    ("tls13_aes128_gcm", TLS13_ONLY, "TLS_AES_128_GCM_SHA256", 0x1301),
    ("tls13_aes256_gcm", TLS13_ONLY, "TLS_AES_256_GCM_SHA384", 0x1302),
    ("tls13_chacha20", TLS13_ONLY, "TLS_CHACHA20_POLY1305_SHA256", 0x1303),
    ("tls12_aes128_gcm", TLS12_ONLY, "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", 0xC02F),
    ("tls12_aes256_gcm", TLS12_ONLY, "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", 0xC030),
    ("tls12_chacha20", TLS12_ONLY, "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", 0xCCA8),
]:

    def run_scenario():
        double_ack(**create_tls_parameters())

    run_scenario.__name__ = f"{name}_double_ack"
    run_scenario.__doc__ = f"The double ack, under {suite}."
    register_tls_scenario(
        OPENSSL,
        version,
        build_cipher_option(suite),
        required_filters=[build_cipher_filter(suite_id)],
        **EXPECT_DOUBLE_ACK,
    )(run_scenario)


@register_tls_scenario(
    OPENSSL,
    TLS12_ONLY,
    build_cipher_option("TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256"),
    must=["encrypted"],
    count_frames=False,
    required_filters=[build_cipher_filter(0xC027), "amqp.method.arguments.reply_code == 406"],
)
def tls12_cbc_not_decrypted():
    """The double ack, under TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256. The key log is right, but CBC suites are not
    decrypted."""
    double_ack(**create_tls_parameters())


def run_resumed_double_ack():
    """Establishes a TLS session, then runs `double_ack` on a second connection that resumes it."""
    options = create_tls_parameters(ResumingContext)
    context = options["ssl_options"].context
    with open_connection("orders-api", **options) as connection:
        connection.channel()
        context.session = context.last_socket.session
    double_ack(**options)


@register_tls_scenario(
    OPENSSL, TLS12_ONLY, required_filters=[f"{SERVER_HELLO} && tls.change_cipher_spec"], **EXPECT_DOUBLE_ACK
)
def tls12_resumed_double_ack():
    """A second connection resumes the first one's session by its id, and commits the double ack."""
    run_resumed_double_ack()


@register_tls_scenario(OPENSSL, TLS13_ONLY, SESSION_TICKETS, required_filters=[TLS13_RESUMPTION], **EXPECT_DOUBLE_ACK)
def tls13_resumed_double_ack():
    """A second connection resumes the first one's session with a ticket, and commits the double ack."""
    run_resumed_double_ack()


@register_tls_scenario(
    OPENSSL, TLS13_ONLY, "{supported_groups, [secp521r1]}", required_filters=[HELLO_RETRY_REQUEST], **EXPECT_DOUBLE_ACK
)
def tls13_hello_retry_double_ack():
    """The broker answers the first ClientHello with a HelloRetryRequest for P-521. Then the double ack."""
    double_ack(**create_tls_parameters())


@contextmanager
def open_s_client_tunnel():
    """Yields a connection tunneled through `openssl s_client`, and a function that sends s_client a command."""
    command = ["openssl", "s_client", "-quiet", "-no_ign_eof", "-connect", "127.0.0.1:5671"]
    command += ["-CAfile", STATE_DIRECTORY / "cert.pem", "-keylogfile", os.environ["LAB_KEYLOG"]]
    read_fd, write_fd = os.pipe()

    def relay_connection(listener):
        with listener.accept()[0] as client, subprocess.Popen(command, stdin=read_fd, stdout=client):
            with suppress(ConnectionError):
                while data := client.recv(65536):
                    os.write(write_fd, data)
            os.close(write_fd)

    def send_command(letter):
        time.sleep(0.2)  # s_client recognizes a command only at the start of a read.
        os.write(write_fd, letter + b"\n")
        time.sleep(0.2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=relay_connection, args=[listener], daemon=True)
        thread.start()
        with open_connection("orders-worker", port=listener.getsockname()[1]) as connection:
            yield connection, send_command
        thread.join(5)
    os.close(read_fd)


@register_tls_scenario(
    f"{PIKA} through openssl s_client",
    TLS13_ONLY,
    required_filters=[f"tls.handshake.type == 24 && tcp.{direction}port == 5671" for direction in ("src", "dst")],
    **EXPECT_DOUBLE_ACK,
)
def tls13_key_update_double_ack():
    """The client updates its own key, and later asks the broker to update too. The double ack follows both."""
    with open_s_client_tunnel() as (connection, send_command):
        fill_queue(connection, "orders", 3)
        send_command(b"k")
        channel, deliveries = start_consumer(connection, "orders")
        for tag in receive_tags(connection, deliveries, 3):
            channel.basic_ack(tag)
        send_command(b"K")
        channel.basic_ack(3)
        channel.basic_qos(prefetch_count=10)


def run_mutual_tls_double_ack():
    """Issues a client certificate with the broker's key, then runs `double_ack` with it."""
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=orders-worker"]
    command += ["-CA", "cert.pem", "-CAkey", "key.pem", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(
        [*command, "-keyout", "client.key", "-out", "client.pem"], cwd=STATE_DIRECTORY, check=True, capture_output=True
    )
    options = create_tls_parameters()
    options["ssl_options"].context.load_cert_chain(STATE_DIRECTORY / "client.pem", STATE_DIRECTORY / "client.key")
    double_ack(**options)


MUTUAL_TLS_OPTIONS = [
    "{verify, verify_peer}",
    "{fail_if_no_peer_cert, true}",
    f'{{cacertfile, "{STATE_DIRECTORY / "cert.pem"}"}}',
]
CLIENT_CERTIFICATE_VERIFY = "tls.handshake.type == 15 && tcp.dstport == 5671"


@register_tls_scenario(
    OPENSSL, TLS13_ONLY, *MUTUAL_TLS_OPTIONS, required_filters=[CLIENT_CERTIFICATE_VERIFY], **EXPECT_DOUBLE_ACK
)
def tls13_client_certificate_double_ack():
    """The broker demands a client certificate and gets one. Then the double ack."""
    run_mutual_tls_double_ack()


@register_tls_scenario(
    OPENSSL, TLS12_ONLY, *MUTUAL_TLS_OPTIONS, required_filters=[CLIENT_CERTIFICATE_VERIFY], **EXPECT_DOUBLE_ACK
)
def tls12_client_certificate_double_ack():
    """The broker demands a client certificate and gets one. Then the double ack."""
    run_mutual_tls_double_ack()


def transfer_large_body():
    with open_connection(**create_tls_parameters()) as connection:
        fill_queue(connection, "scans", 0)
        channel, deliveries = start_consumer(connection, "scans")
        channel.confirm_delivery()
        channel.basic_publish("", "scans", bytes(range(256)) * 200, pika.BasicProperties(delivery_mode=2))
        channel.basic_ack(receive_delivery(connection, deliveries)[0].delivery_tag)
        publish_messages(channel, "scans")
        channel.basic_ack(*receive_tags(connection, deliveries, 1))


MAX_SIZE_RECORD_FILTERS = [f"tls.record.length > 16384 && tcp.{direction}port == 5671" for direction in ("src", "dst")]


@register_tls_scenario(OPENSSL, TLS13_ONLY, required_filters=MAX_SIZE_RECORD_FILTERS)
def tls13_healthy_large_body():
    """A body of 51,200 bytes fills whole 16 KiB records in both directions."""
    transfer_large_body()


@register_tls_scenario(OPENSSL, TLS12_ONLY, required_filters=MAX_SIZE_RECORD_FILTERS)
def tls12_healthy_large_body():
    """A body of 51,200 bytes fills whole 16 KiB records in both directions."""
    transfer_large_body()


@register_tls_scenario(GO_TLS, TLS13_ONLY, SESSION_TICKETS)
def tls13_go_healthy_work_queue():
    """A work queue on two connections, twice idle for 4.7 s under a two-second heartbeat."""
    GO.run("work-queue", url=TLS_URL)


@register_tls_scenario(GO_TLS, TLS13_ONLY, **EXPECT_DOUBLE_ACK)
def tls13_go_double_ack():
    """One connection publishes five messages, and another acks the last of them twice."""
    GO.run("orders", "5", "0", "twice", url=TLS_URL)


@register_tls_scenario(GO_TLS, TLS12_ONLY, **EXPECT_DOUBLE_ACK)
def tls12_go_double_ack():
    """One connection publishes five messages, and another acks the last of them twice."""
    GO.run("orders", "5", "0", "twice", url=TLS_URL)


EXPECT_HANDSHAKE_FAILED = {"must": ["handshake-failed"], "count_frames": False}


@register_tls_scenario(
    OPENSSL, TLS12_ONLY, required_filters=["tls.alert_message.desc == 48"], **EXPECT_HANDSHAKE_FAILED
)
def tls12_untrusted_certificate():
    """The client does not trust the broker's certificate, and ends the handshake with a plaintext unknown_ca alert.
    There are no keys to log."""
    with suppress(ssl.SSLCertVerificationError):
        create_connection(ssl_options=pika.SSLOptions(ssl.create_default_context(), "localhost"), port=5671)


@register_tls_scenario(GO_TLS, TLS13_ONLY, required_filters=["tls.alert_message.desc == 42"], **EXPECT_HANDSHAKE_FAILED)
def tls13_go_untrusted_certificate():
    """The client does not trust the broker's certificate, and ends the handshake with an encrypted bad_certificate
    alert. The key log holds only the handshake secrets."""
    GO.run("untrusted", url=TLS_URL)
