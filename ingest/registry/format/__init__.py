"""The objects that a registry consists of. docs/formats.md specifies them."""
