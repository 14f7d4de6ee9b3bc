"""Images on a store that takes 20 ms for each request, read by one worker with the real S3 and HTTP clients."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

from scripts.bench import inputs
from scripts.bench.cases import Case
from scripts.bench.process import VLMPREP, measure, megabytes, table
from scripts.bench.targets import Report
from vlmprep.storage.stamps import digest

_DELAY_SECONDS = 0.02
_SHARE = 3  # A third of the case's rows are used.


def report(case: Case, work: Path) -> Report:
    """Prepare rows with their images on disk, on S3 and on the web, and stop unless the shards are the same."""
    count, out = case.rows // _SHARE, work / "ours"
    with case.source().open("rb") as lines:
        named = (row | {"image": Path(row["image"]).name} for row in map(json.loads, islice(lines, count)))
        source = inputs.written(work / f"remote-{count}.jsonl", named)
    command = [*VLMPREP, "prepare", source, "-o", out, "-m", case.model(), "--max-length", case.max_length]
    rows, figures, shards = [], {}, {}
    with _slow_store(work / "pictures") as url:
        for name, root in {"disk": work / "pictures", "S3": "s3://bucket", "HTTP": url}.items():
            own = [*command, "--workers", 1, "--media-root", root]
            cost, requests = measure(*own, out=out), _requests(url)
            shards[name] = [digest(file.read_bytes()) for file in sorted(out.glob("train/*.parquet"))]
            if not shards[name] or shards[name] != shards["disk"]:
                raise SystemExit(f"Images on {name} gave another dataset than those on disk")
            again, looks = measure(*own), _requests(url)
            figures[name] = count / cost.wall
            times = [f"{cost.wall:.1f} s", f"{cost.cpu:.1f} s", megabytes(cost.peak), f"**{figures[name]:,.0f}**"]
            rows.append([name, f"{count:,}", requests, *times, f"{again.wall:.1f} s", looks])
    header = "images on|rows|requests|wall|CPU|largest process|rows a second|up to date|its requests"
    return Report(table(header, rows), figures)


@contextmanager
def _slow_store(folder: Path) -> Iterator[str]:
    """Serve the folder, point S3 clients at it with made-up keys, and yield its URL."""
    command = [sys.executable, "-m", "scripts.bench.slow_store", str(folder), str(_DELAY_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": "benchmark",
                "AWS_SECRET_ACCESS_KEY": "benchmark",
                "AWS_EC2_METADATA_DISABLED": "true",
                "no_proxy": "127.0.0.1",
            }
            with patch.dict(os.environ, environment, clear=True):
                yield url
        finally:
            server.terminate()


def _requests(url: str) -> str:
    """Return how many requests the server has had since this was last asked."""
    with urlopen(f"{url}/requests") as response:
        return ", ".join(f"{count:,} {method}" for method, count in json.load(response).items()) or "none"
