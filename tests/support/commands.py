"""Runs a command in the test's own process, which is quicker than starting one."""

from unittest import mock

from click.testing import CliRunner

from workers.cli import main


def invoke_cli(*arguments):
    with mock.patch("workers.cli.common.configure_logging"):  # it would outlast the test
        return CliRunner().invoke(main, [str(part) for part in arguments], color=True)
