"""A source, as the list of its files."""

from msgspec import Struct

from vlmprep.config.sources import SourceSettings
from vlmprep.storage import Location, StorageOptions


class SourceFile(Struct):
    url: str  # Absolute.
    label: str  # As the user knows it, with no secrets.
    format: str  # A key of `formats.FORMATS`.
    split: str = "train"
    members: list[str] = []  # Where each row is a file of its own, `url` is their folder and these are their URLs.
    stored: str = ""  # If vlmprep wrote it with nothing lost: for which target.
    options: StorageOptions = {}  # The run's storage options. They may hold secrets.

    @property
    def location(self) -> Location:
        return Location(self.url, self.options)


class Source(Struct):
    name: str
    settings: SourceSettings
    files: list[SourceFile]
    watched: list[str]  # Every file whose content decides the rows.
    version: str = ""  # Whatever else decides them.
    ignored: list[str] = []  # Files of a folder that were passed over.
    options: StorageOptions = {}
