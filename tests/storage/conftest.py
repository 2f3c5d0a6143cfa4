from tests.support.azurite import azurite, in_azurite  # noqa: F401
from tests.support.buckets import anywhere, in_bucket, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.gcs import gcs_mock, in_gcs  # noqa: F401
