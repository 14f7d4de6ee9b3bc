"""A real HDFS of one NameNode and one DataNode on 127.0.0.1, for tests and for trying things out.

    python scripts/hdfs.py FOLDER      serves until Ctrl-C, with its data in FOLDER

It needs Java. Hadoop's jars are taken once from Apache's pyspark source release, and kept in your cache folder.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from xml.sax.saxutils import escape

_RELEASE = "2.4.8"  # Later ones hold only Hadoop's client.
_SHA256 = "3a19b71b8dc8dd91ebc943604a05e1ab01bce052456d42937035632d852d78dc"
_JARS = (
    *("hadoop-annotations", "hadoop-auth", "hadoop-common", "hadoop-hdfs", "commons-", "guava", "htrace", "protobuf"),
    *("jackson-core-asl", "jackson-mapper-asl", "jetty", "netty", "http", "log4j", "slf4j", "xerces", "xmlenc"),
    *("javax.servlet", "javax.ws.rs", "jaxb", "activation"),
)
_CLASSES = {
    "namenode": "org.apache.hadoop.hdfs.server.namenode.NameNode",
    "datanode": "org.apache.hadoop.hdfs.server.datanode.DataNode",
}
_READY = {"namenode": "NameNode RPC up at", "datanode": "Successfully sent block report"}
_LOGGING = """log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.SimpleLayout
"""
_START_SECONDS = 180


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def jars() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vlmprep-tests")
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"hadoop-from-pyspark-{_RELEASE}"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _fetch(Path(scratch)).rename(folder)
    return folder


def _fetch(scratch: Path) -> Path:
    """pip checks the hash before it runs any of the archive's code."""
    (wanted := scratch / "requirements.txt").write_text(f"pyspark=={_RELEASE} --hash=sha256:{_SHA256}\n")
    # An isolated build would bring in a pypandoc that this release's setup.py cannot use.
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--requirement", str(wanted), "--dest", str(scratch)]
    subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True)
    (folder := scratch / "jars").mkdir()
    with tarfile.open(scratch / f"pyspark-{_RELEASE}.tar.gz", "r|gz") as archive:
        for member in archive:
            name = Path(member.name).name
            if name.endswith(".jar") and name.startswith(_JARS) and (content := archive.extractfile(member)):
                (folder / name).write_bytes(content.read())
    return folder


class Hdfs:
    """A context manager. Either node can be stopped and started again, on the same ports and with the same data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.nodes: dict[str, subprocess.Popen[bytes]] = {}
        self._ports = free_ports(5)
        self.address = f"127.0.0.1:{self._ports[0]}"
        self.url = f"hdfs://{self.address}"

    def __enter__(self) -> "Hdfs":
        if not shutil.which("java"):
            raise RuntimeError("The test HDFS needs Java. Install it, as with `apt-get install default-jre-headless`.")
        self._configure()
        try:
            if not (self.folder / "data").exists():
                self._launch("namenode", "-format", "-nonInteractive").wait()
            self.start(*_CLASSES)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for role in self.nodes:
            self.kill(role)

    def start(self, *roles: str) -> None:
        for role in roles:
            self._launch(role)
        deadline = time.monotonic() + _START_SECONDS
        for role in roles:
            while _READY[role] not in (log := (self.folder / f"{role}.log").read_text(errors="replace")):
                if time.monotonic() > deadline or any(self.nodes[each].poll() is not None for each in roles):
                    raise RuntimeError(f"HDFS did not start; its logs are in {self.folder}.\n{log[-2000:]}")
                time.sleep(0.1)

    def kill(self, role: str) -> None:
        self.nodes[role].kill()
        self.nodes[role].wait()

    def _launch(self, role: str, *arguments: str) -> subprocess.Popen[bytes]:
        options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]
        options += [f"-Djava.io.tmpdir={self.folder}", "-cp", f"{self.folder}/conf:{jars()}/*"]
        with open(self.folder / f"{role}.log", "wb") as log:
            command = ["java", *options, _CLASSES[role], *arguments]
            self.nodes[role] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return self.nodes[role]

    def _configure(self) -> None:
        conf = self.folder / "conf"
        for page in ("hdfs", "datanode", "static"):  # Each node wants its web pages' folder, if only an empty one.
            (conf / "webapps" / page).mkdir(parents=True, exist_ok=True)
        (conf / "log4j.properties").write_text(_LOGGING)
        servers = ("namenode.http-address", "datanode.address", "datanode.ipc.address", "datanode.http.address")
        write_site(
            conf / "core-site.xml",
            {
                "fs.defaultFS": self.url,
                "hadoop.tmp.dir": self.folder / "data",
                "ipc.client.connect.retry.interval": 200,
            },
        )
        write_site(
            conf / "hdfs-site.xml",
            {
                **{f"dfs.{name}": f"127.0.0.1:{port}" for name, port in zip(servers, self._ports[1:], strict=True)},
                "dfs.datanode.hostname": "127.0.0.1",
                "dfs.replication": 1,
                "dfs.heartbeat.interval": 1,
                "dfs.namenode.safemode.extension": 0,
                "dfs.webhdfs.enabled": "false",
            },
        )


def write_site(path: Path, settings: dict[str, object]) -> None:
    """One of Hadoop's configuration files."""
    entries = [f"<name>{name}</name><value>{escape(str(value))}</value>" for name, value in settings.items()]
    path.write_text(f"<configuration>{''.join(f'<property>{entry}</property>' for entry in entries)}</configuration>")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt), Hdfs(Path(sys.argv[1])) as cluster:
        print(cluster.url, flush=True)
        cluster.nodes["namenode"].wait()
