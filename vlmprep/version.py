"""The release number, apart so that packaging and manifests can read it without importing anything."""

VERSION = "0.4.0"
