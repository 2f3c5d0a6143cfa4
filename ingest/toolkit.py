"""What a program on top of the library needs beyond `ingest`. The ones in `workers` use nothing else."""

from typing import TYPE_CHECKING, Any

from ingest.lazy import load

if TYPE_CHECKING:
    from ingest.check import read_feed as read_feed
    from ingest.check.report import Difference as Difference
    from ingest.check.report import Run as Run
    from ingest.errors import printable as printable
    from ingest.errors import unreadable as unreadable
    from ingest.export import linked_onnx as linked_onnx
    from ingest.export import stream_onnx as stream_onnx
    from ingest.ir.data import Buffer as Buffer
    from ingest.options import Opset as Opset
    from ingest.options import Positive as Positive
    from ingest.options import ServingLayout as ServingLayout
    from ingest.options import checked_opset as checked_opset
    from ingest.phases import check_options as check_options
    from ingest.pipeline import shipping as shipping
    from ingest.pipeline.calls import OnEvent as OnEvent
    from ingest.pipeline.head_start import start_workers_ahead as start_workers_ahead
    from ingest.pipeline.orders import Order as Order
    from ingest.pipeline.runner import LocalRunner as LocalRunner
    from ingest.pipeline.shipping import Parcel as Parcel
    from ingest.processes.cores import usable_cores as usable_cores
    from ingest.processes.pool import WorkerPool as WorkerPool
    from ingest.progress import OnProgress as OnProgress
    from ingest.progress import PhaseBegun as PhaseBegun
    from ingest.registry.documents import digest_of as digest_of
    from ingest.registry.exports import exported_files as exported_files
    from ingest.registry.feed import Feed as Feed
    from ingest.registry.feed import Place as Place
    from ingest.registry.history import History as History
    from ingest.registry.manifest import local_user as local_user
    from ingest.registry.names import check_alias as check_alias
    from ingest.registry.names import check_name as check_name
    from ingest.registry.original import relative_path as relative_path
    from ingest.registry.splicing import HEADER as HEADER
    from ingest.registry.splicing import Splicing as Splicing
    from ingest.sources.bundles import bundle_at as bundle_at
    from ingest.sources.naming import name_of_bundle as name_of_bundle
    from ingest.sources.naming import name_of_file as name_of_file
    from ingest.sources.scans import data_files_of as data_files_of
    from ingest.sources.selection import Selection as Selection
    from ingest.sources.selection import is_onnx_or_data as is_onnx_or_data
    from ingest.sources.watched import Stamps as Stamps
    from ingest.sources.watched import WatchedBundles as WatchedBundles
    from ingest.sources.watched import WatchedModels as WatchedModels
    from ingest.sources.watched import seems_unfinished as seems_unfinished
    from ingest.storage.base import Storage as Storage
    from ingest.storage.base import StoredObject as StoredObject
    from ingest.storage.files import replace_file as replace_file
    from ingest.storage.files import sync as sync
    from ingest.storage.files import unique_name as unique_name
    from ingest.storage.files import writing as writing
    from ingest.storage.http import client_settings as client_settings
    from ingest.storage.http import seconds_to_wait as seconds_to_wait
    from ingest.storage.http import unlogged as unlogged
    from ingest.storage.places import check_local as check_local
    from ingest.storage.places import registry_scheme as registry_scheme
    from ingest.store.arrays import Store as Store
    from ingest.store.reading import StoredData as StoredData
    from ingest.tasks import background as background
    from ingest.tasks import clean_up_in_thread as clean_up_in_thread
    from ingest.tasks import entered_in_thread as entered_in_thread
    from ingest.version import VERSION as VERSION

_HOMES = {
    "read_feed": "ingest.check",
    "Difference": "ingest.check.report",
    "Run": "ingest.check.report",
    "printable": "ingest.errors",
    "unreadable": "ingest.errors",
    "linked_onnx": "ingest.export",
    "stream_onnx": "ingest.export",
    "Buffer": "ingest.ir.data",
    "ServingLayout": "ingest.options",
    "Opset": "ingest.options",
    "Positive": "ingest.options",
    "checked_opset": "ingest.options",
    "check_options": "ingest.phases",
    "shipping": "ingest.pipeline",
    "OnEvent": "ingest.pipeline.calls",
    "start_workers_ahead": "ingest.pipeline.head_start",
    "Order": "ingest.pipeline.orders",
    "LocalRunner": "ingest.pipeline.runner",
    "Parcel": "ingest.pipeline.shipping",
    "usable_cores": "ingest.processes.cores",
    "WorkerPool": "ingest.processes.pool",
    "OnProgress": "ingest.progress",
    "PhaseBegun": "ingest.progress",
    "digest_of": "ingest.registry.documents",
    "exported_files": "ingest.registry.exports",
    "Feed": "ingest.registry.feed",
    "Place": "ingest.registry.feed",
    "History": "ingest.registry.history",
    "local_user": "ingest.registry.manifest",
    "check_alias": "ingest.registry.names",
    "check_name": "ingest.registry.names",
    "relative_path": "ingest.registry.original",
    "HEADER": "ingest.registry.splicing",
    "Splicing": "ingest.registry.splicing",
    "bundle_at": "ingest.sources.bundles",
    "name_of_bundle": "ingest.sources.naming",
    "name_of_file": "ingest.sources.naming",
    "data_files_of": "ingest.sources.scans",
    "Selection": "ingest.sources.selection",
    "is_onnx_or_data": "ingest.sources.selection",
    "Stamps": "ingest.sources.watched",
    "WatchedBundles": "ingest.sources.watched",
    "WatchedModels": "ingest.sources.watched",
    "seems_unfinished": "ingest.sources.watched",
    "StoredObject": "ingest.storage.base",
    "Storage": "ingest.storage.base",
    "replace_file": "ingest.storage.files",
    "sync": "ingest.storage.files",
    "unique_name": "ingest.storage.files",
    "writing": "ingest.storage.files",
    "client_settings": "ingest.storage.http",
    "seconds_to_wait": "ingest.storage.http",
    "unlogged": "ingest.storage.http",
    "check_local": "ingest.storage.places",
    "registry_scheme": "ingest.storage.places",
    "Store": "ingest.store.arrays",
    "StoredData": "ingest.store.reading",
    "background": "ingest.tasks",
    "clean_up_in_thread": "ingest.tasks",
    "entered_in_thread": "ingest.tasks",
    "VERSION": "ingest.version",
}
__all__ = list(_HOMES)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return load(__name__, _HOMES, name)
