"""A storage that injects a fault or a rival's work at a chosen call, while the real code runs above it."""

import math

import ingest


class Injected(ingest.Registry):
    """A handle of its own on a registry. Other handles, and so the injected actions, meet no fault."""

    def __reduce__(self):
        return ingest.Registry(self.url).__reduce__()

    def before(self, operation, action, key="", times=1):
        """Run `action` before this method of the storage or its leases, if it is called for `key`."""
        storage = self.repository.storage
        owner = storage if hasattr(storage, operation) else storage.leases
        real = getattr(owner, operation)

        def wrapped(*arguments, **more):
            nonlocal times
            if times > 0 and key in str(arguments[:1]):
                times -= 1
                action()
            return real(*arguments, **more)

        setattr(owner, operation, wrapped)
        return self

    def always_before(self, operation, action, key=""):
        return self.before(operation, action, key, math.inf)


def injected(registry):
    return Injected(registry.url)


def failing(code, message="injected"):
    def fail():
        raise ingest.IngestError(ingest.Code(code), message)

    return fail
