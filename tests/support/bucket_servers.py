"""MinIO, and a relay in front of it that adds delays and faults: for the tests of buckets and `benchmarks.buckets`.

Both run only inside a network namespace that has nothing but loopback, and with made-up keys.
"""

import http.client
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

KEY = "made-up-key-id"
SECRET = "made-up-secret-key"
MINIO_PORT = 9000
RELAY_PORT = 9100
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{RELAY_PORT}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9023",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "*",
    "HF_HUB_OFFLINE": "1",
}
OWN_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_", "FSSPEC_", "MINIO_")


def isolated_job(network, command, variables=None, **options):
    """`command` in the namespace of `ray_cluster.loopback_network`, with none of this machine's own credentials."""
    inherited = network.environment.items()
    network.environment = {
        name: value
        for name, value in inherited
        if not name.startswith(OWN_SETTINGS) and not name.lower().endswith("_proxy")
    }
    return network.job(command, ENVIRONMENT | (variables or {}), **options)


def check_isolated():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a loopback-only network"
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"


@contextmanager
def minio(folder):
    """Yields a client that talks to the server directly."""
    import s3fs

    check_isolated()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{MINIO_PORT}", str(folder)]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready():
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.05)
            yield s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{MINIO_PORT}", use_listings_cache=False)
        finally:
            server.kill()


def _is_ready():
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", MINIO_PORT, timeout=5)
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


class Relay(ThreadingHTTPServer):
    """Passes each request on to MinIO as it came, so that signatures hold.

    `fault(path, start, length)` hears of each read of an object. It may return `drop`, to break the connection in the
    middle of the answer, `whole`, to ignore the range, or a status to answer with.
    """

    request_queue_size = 256

    def __init__(self, port=RELAY_PORT, delay_s=0, certificate=None):
        check_isolated()
        super().__init__(("127.0.0.1", port), RelayHandler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.delay_s = delay_s
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.fault = lambda path, start, length: None
        self.reads = []  # the path, start and length of each
        self.requests = 0

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients hang up on requests that they no longer need
            super().handle_error(request, address)

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class RelayHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.onward = http.client.HTTPConnection("127.0.0.1", MINIO_PORT)

    def finish(self):
        self.onward.close()
        super().finish()

    def do_GET(self):
        relay = self.server
        relay.requests += 1
        time.sleep(relay.delay_s)
        headers = dict(self.headers)
        fault = None
        if "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            read = (unquote(self.path.partition("?")[0]), first, last + 1 - first)
            relay.reads.append(read)
            fault = relay.fault(*read)
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        if fault == "whole":
            del headers["Range"]
        self.onward.request(self.command, self.path, headers=headers)
        response = self.onward.getresponse()
        body = response.read()
        if fault == "drop":
            body = body[: len(body) // 2]
            self.close_connection = True
        headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(body))))
        return self.answer(response.status, headers, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def bytes_below(folder):
    """What the files below `folder` take at this moment."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.stat(f"{parent}/{name}").st_size  # noqa: PTH116
    return total
