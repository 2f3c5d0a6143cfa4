"""A worker process: it takes one request at a time from its channel until it is ended."""

import faulthandler
import fcntl
import gc
import logging
import os
import pickle
import signal
import threading
import time
import traceback
from importlib import import_module

from ingest.errors import Code, IngestError, as_ingest_error
from ingest.logs import fields_of
from ingest.processes import messages
from ingest.processes.conversation import Channel, Conversation


class _LogForwarder(logging.Handler):
    """Sends log records to the pool, since the caller's handlers, levels and context are in its process."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        fields = fields_of(record)
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(*record.exc_info))
        try:
            self._channel.send(messages.Logged(record.levelno, record.getMessage(), fields))
        except Exception:  # a record that cannot be sent must not fail the model
            self.handleError(record)


def _forward_logs(channel: Channel) -> None:
    logger = logging.getLogger("ingest")
    logger.handlers, logger.propagate = [_LogForwarder(channel)], False
    logger.setLevel(logging.DEBUG)


def _die_with(parent: int) -> None:
    """End this process when `parent` ends, however that happens."""
    # Standard input is a pipe that the parent never writes to. On Linux its closing sends a fatal SIGIO,
    # which works even while native code holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def watch() -> None:  # for other systems, and for a parent whose forks keep the pipe open
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def serve(descriptor: int, parent: int, preload: str) -> None:
    _die_with(parent)
    faulthandler.enable()
    gc.disable()  # imports make no garbage, and the collector would walk their objects again and again
    from ingest.processes.operators import install

    import_module(preload)
    gc.freeze()
    gc.enable()
    channel = Channel(descriptor)
    channel.send(messages.Loaded())
    _forward_logs(channel)
    while True:
        request = channel.receive()
        os.ftruncate(2, 0)  # standard error is a file, in which the pool finds only this task's output
        channel.send(messages.Started())
        gc.disable()  # a graph is garbage only once its job is done
        try:
            install(request.operators)
            done = messages.Done(pickle.loads(request.task)(Conversation(channel, request.progress)))
        except MemoryError:
            done = messages.Done(
                IngestError(Code.LIMIT_EXCEEDED, "the model needs more memory than there is")
            )
        except Exception as error:
            done = messages.Done(as_ingest_error(error, request.name))
        channel.send(done)
        del request, done
        gc.enable()
