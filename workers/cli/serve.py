"""`onnx-ingest serve`."""

import sys

import click

from ingest import Code, IngestError
from workers.cli.common import command, option_flags, source_flags
from workers.cli.output import say, say_json
from workers.config import Settings


@command()
@click.option("--host", "service__host", metavar="ADDRESS", help="Any but loopback needs ONNX_INGEST_TOKEN.")
@click.option(
    "--port", "service__port", type=click.IntRange(0, 65535), metavar="N", help="0 for any.  [default: 8000]"
)
@click.option("--watch", "service__watch", metavar="FOLDER", help="Also ingest what arrives in FOLDER.")
@click.option("--root", "service__roots", multiple=True, metavar="DIR", help="Allow jobs for files in DIR.")
@click.option(
    "--url-host", "service__url_hosts", multiple=True, metavar="HOST", help="Allow jobs for URLs of HOST."
)
@source_flags
@option_flags
@click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster: tcp://HOST:PORT, or local.")
def serve(settings: Settings, as_json: bool) -> None:
    """Serve the HTTP API and the page."""
    import anyio

    try:
        from workers.service.server import run_server
    except ModuleNotFoundError as error:
        remedy = "pip install 'onnx-ingest[serve]'"
        raise IngestError(Code.INVALID_OPTION, f"the service needs {error.name}: {remedy}") from None

    def announce(url: str) -> None:
        if as_json:
            say_json({"url": url})
        else:
            say(f"serving {settings.registry} at {url}")
        sys.stdout.flush()

    anyio.run(run_server, settings, announce)
