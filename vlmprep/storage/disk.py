"""This machine's own files, under the names of fsspec's methods. Importing fsspec takes longer than "up to date"."""

import os
from typing import IO, Any


class Disk:
    makedirs = staticmethod(os.makedirs)
    mv = staticmethod(os.replace)
    rm_file = staticmethod(os.unlink)
    rmdir = staticmethod(os.rmdir)

    def info(self, path: str) -> dict[str, int]:
        return {"size": os.stat(path).st_size}

    def ls(self, path: str, detail: bool) -> list[str]:
        return os.listdir(path)

    def open(self, path: str, mode: str) -> IO[Any]:
        return open(path, mode)

    def rm(self, path: str, recursive: bool) -> None:
        if recursive and os.path.isdir(path) and not os.path.islink(path):
            import shutil

            shutil.rmtree(path)
        else:
            os.unlink(path)

    def invalidate_cache(self, path: str) -> None:
        pass
