"""The release. The build reads it here, since asking the installed metadata costs each worker 25 ms."""

VERSION = "0.3.0"
