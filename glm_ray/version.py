"""The release. It is here, and not only in the package's metadata, so that a source tree knows it too."""

VERSION = "0.1.0"
