"""Real servers on loopback, which the tests start and stop: HTTP, HDFS, S3 and Ray."""

import atexit
import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from scripts.hdfs import Hdfs, free_ports

S3_KEYS = {"AWS_ACCESS_KEY_ID": "AKIAVLMPREPTESTS", "AWS_SECRET_ACCESS_KEY": "s3cret-of-the-tests"}

# The kinds of `new_store`, as parameters of a test.
SERVERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("hdfs", "s3")]

_shared = ExitStack()
atexit.register(_shared.close)


def unavailable(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the test waited in vain"
        time.sleep(0.005)


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@contextmanager
def background(command, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


@contextmanager
def _serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.meddle = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def web_server(files):
    """Serves a dict of files at its `url`, in ranges, and with no ETag or date.

    Its `meddle(method, path)` may return a status, headers and a body to send instead.
    """

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = server.meddle(self.command, self.path) or self.file()
            self.send_response_only(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                with suppress(ConnectionError):
                    self.wfile.write(data)

        def file(self):
            if (data := files.get(self.path[1:])) is None:
                return 404, {}, b""
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return 206, {}, data[int(wanted[1]) : int(wanted[2]) + 1]
            return 200, {}, data

        do_GET = do_HEAD = do_POST = do_PUT = answer

    with _serving(Handler) as server:
        yield server


@contextmanager
def new_hdfs():
    if not shutil.which("java"):
        unavailable("the test HDFS needs Java")
    with tempfile.TemporaryDirectory() as folder, Hdfs(Path(folder)) as cluster:
        yield cluster


@contextmanager
def new_s3():
    """Yields moto's process, with its `endpoint`. It has one bucket, named `bucket`."""
    [port] = free_ports(1)
    with background([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]) as process:
        wait_until(lambda: _listens(port))
        process.endpoint = f"http://127.0.0.1:{port}"
        s3_client(process.endpoint).create_bucket(Bucket="bucket")
        yield process


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def s3_client(endpoint):
    import boto3

    keys = {name.lower(): value for name, value in S3_KEYS.items()}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


@cache
def shared_hdfs():
    return _shared.enter_context(new_hdfs())


@cache
def shared_s3():
    return _shared.enter_context(new_s3())


class HdfsStore:
    """A new folder, `url`. `files` and `put` go round vlmprep, by the driver's own client."""

    def __init__(self, cluster):
        from hdfs_native import Client

        self.path = f"/{uuid.uuid4().hex}"
        self.url = cluster.url + self.path
        self.client = Client(cluster.url)

    def files(self, folder):
        root = f"{self.path}/{folder}/"
        with suppress(FileNotFoundError):
            paths = [status.path for status in self.client.list_status(root[:-1], True) if not status.isdir]
            return {path.removeprefix(root): self.client.read(path).read() for path in paths}
        return {}

    def put(self, name, data):
        from hdfs_native import WriteOptions

        with self.client.create(f"{self.path}/{name}", WriteOptions(overwrite=True)) as file:
            file.write(data)


class S3Store:
    """As `HdfsStore`. vlmprep, here and in subprocesses, is pointed at `through` if that is given."""

    def __init__(self, server, monkeypatch, through=None):
        from s3fs import S3FileSystem

        self.path = uuid.uuid4().hex
        self.url = f"s3://bucket/{self.path}"
        self.client = s3_client(server.endpoint)
        for name, value in {**S3_KEYS, "AWS_ENDPOINT_URL": through or server.endpoint}.items():
            monkeypatch.setenv(name, value)
        S3FileSystem.clear_instance_cache()

    def files(self, folder):
        root = f"{self.path}/{folder}/"
        keys = [item["Key"] for item in self.client.list_objects_v2(Bucket="bucket", Prefix=root).get("Contents", [])]
        return {key[len(root) :]: self.client.get_object(Bucket="bucket", Key=key)["Body"].read() for key in keys}

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=f"{self.path}/{name}", Body=data)


def new_store(kind, monkeypatch):
    return HdfsStore(shared_hdfs()) if kind == "hdfs" else S3Store(shared_s3(), monkeypatch)


@contextmanager
def s3_proxy(server):
    """Stands before moto. Its `meddle(method, path, body)` may return another body, or a status and an error text."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            verdict = proxy.meddle(self.command, self.path, body)
            if isinstance(verdict, tuple):
                status, data = verdict[0], f"<Error>{verdict[1]}</Error>".encode()
                headers = [("Content-Length", len(data))]
            else:
                behind = http.client.HTTPConnection(server.endpoint.removeprefix("http://"))
                sent = {name: value for name, value in self.headers.items() if "checksum" not in name.lower()}
                behind.request(self.command, self.path, verdict or body, sent)
                answer = behind.getresponse()
                status, headers, data = answer.status, answer.getheaders(), answer.read()
                behind.close()
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with _serving(Handler) as proxy:
        proxy.endpoint = proxy.url
        yield proxy


@contextmanager
def namespace(kind, setup):
    """A `--net` or `--mount` namespace in which `setup` was run. Yields its holder, with a `prefix` for commands."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    if not shutil.which("unshare") or subprocess.run(["unshare", *user, kind, "true"]).returncode:
        unavailable(f"this test needs `unshare {kind}`")
    command = ["unshare", *user, kind, "sh", "-c", '"$@" && echo ready && exec cat', "sh", *setup]
    with background(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        holder.prefix = ["nsenter", f"--target={holder.pid}", kind, *(user and ["--user", "--preserve-credentials"])]
        yield holder


@contextmanager
def small_disk(folder, options):
    """Yields the path of a tmpfs, mounted with these options, that only we know of."""
    folder.mkdir()
    with namespace("--mount", ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]) as holder:
        yield Path(f"/proc/{holder.pid}/root{folder}")


_LOOPBACK_UP = (
    "import fcntl, socket, struct; fcntl.ioctl(s := socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
)


class Ray:
    """A cluster in a network of its own, as Ray looks for a public address whatever it is told."""

    address = "127.0.0.1:6379"

    def __init__(self, stack):
        self._stack = stack
        self._home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))  # Short: it holds sockets.
        self.prefix = stack.enter_context(namespace("--net", [sys.executable, "-c", _LOOPBACK_UP])).prefix
        self.prefix += ["env", f"RAY_TMPDIR={self._home}", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={uuid.uuid4().hex}"]
        self.prefix += ["HF_HUB_OFFLINE=1"]
        self.head = self.add_node("--head", "--port=6379", "--include-dashboard=false")

    def add_node(self, *options, prefix=()):
        log = Path(self._home, f"{uuid.uuid4().hex}.log")
        command = [*self.prefix, *prefix, sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block"]
        command += ["--num-cpus=1", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
        command += ["--disable-usage-stats", *(options or [f"--address={self.address}"])]
        with log.open("w") as file:
            node = self._stack.enter_context(background(command, stdout=file, stderr=file))
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def start(self, *command):
        return self._stack.enter_context(background([*self.prefix, *command]))


@contextmanager
def new_ray():
    with ExitStack() as stack:
        yield Ray(stack)
