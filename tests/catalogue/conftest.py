from tests.support.buckets import anywhere, in_bucket, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
