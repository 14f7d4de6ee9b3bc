"""A loopback server that answers as S3 and the web do, after a delay: python -m scripts.bench.slow_store FOLDER SECONDS

The folder's files are those of the bucket `bucket`. It prints its port, and `/requests` gives how many requests of
each method it has had since that was last asked. It checks no signatures, so it costs far less than its client.
"""

import asyncio
import json
import sys
from collections import Counter
from email.utils import formatdate
from pathlib import Path

import xxhash


async def serve(folder: Path, delay: float) -> None:
    requests: Counter[str] = Counter()

    def answer(method: str, path: str) -> bytes:
        status, headers, body = "200 OK", "", b""
        if path == "/requests":
            body = json.dumps(requests).encode()
            requests.clear()
        elif (file := folder / path.rpartition("/")[2]).is_file():
            requests[method] += 1
            body, changed = file.read_bytes(), formatdate(file.stat().st_mtime, usegmt=True)
            headers = f'ETag: "{xxhash.xxh3_128_hexdigest(body)}"\r\nLast-Modified: {changed}\r\n'
        else:
            requests[method] += 1
            status = "404 Not Found"
        head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode()
        return head if method == "HEAD" else head + body

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                method, path, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
                await asyncio.sleep(delay)
                writer.write(answer(method, path))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=256)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
