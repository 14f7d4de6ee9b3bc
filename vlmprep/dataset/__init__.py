"""The dataset on its store: columns, files, manifest, and how a new one replaces an old one."""
