"""The record of the files that a dataset was made from: gzipped JSON Lines, a key and then a stamp a line."""

import gzip
import io
import zlib
from collections.abc import Iterable
from itertools import islice

import msgspec

from vlmprep.storage import Folder, is_url, redact
from vlmprep.storage.stamps import Stamp
from vlmprep.storage.threads import each

_BATCH = 1024


class StampLog:
    """Compresses as it goes. Logs can be joined end to end."""

    def __init__(self, stamps: Iterable[Stamp] = ()) -> None:
        self._buffer = io.BytesIO()
        self._file = gzip.GzipFile(fileobj=self._buffer, mode="wb", compresslevel=1, mtime=0)
        self.count = 0
        for stamp in stamps:
            self.add(stamp)

    def add(self, stamp: Stamp) -> None:
        self._file.write(msgspec.json.encode(Stamp(redact(stamp.location), stamp.state, stamp.digest)) + b"\n")
        self.count += 1

    def finish(self) -> bytes:
        self._file.close()
        return self._buffer.getvalue()


def key_line(key: str) -> bytes:
    return gzip.compress(key.encode() + b"\n", mtime=0)


def inputs_hold(folder: Folder, name: str, key: str | None = None, known: Iterable[str] = ()) -> bool:
    """Whether the log has this key and none of its files has changed. `known` gives back redacted URLs' secrets."""
    if folder.size(name) is None:
        return False
    locations = {redact(location): location for location in known}
    decode = msgspec.json.Decoder(Stamp).decode
    with folder.open(name) as file, gzip.open(file) as lines:
        try:
            if key is not None and lines.readline().strip() != key.encode():
                return False
            while stamps := list(map(decode, islice(lines, _BATCH))):
                if any("***" in stamp.location and stamp.location not in locations for stamp in stamps):
                    return False
                for stamp in stamps:
                    stamp.location = locations.get(stamp.location, stamp.location)
                if not all(each(Stamp.holds, stamps, remote=any(is_url(stamp.location) for stamp in stamps))):
                    return False
        except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
            return False
    return True
