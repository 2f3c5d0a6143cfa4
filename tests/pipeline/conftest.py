from tests.support.buckets import in_bucket, proxy, s3_server  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.pipelines import misbehaving_operator, pipeline  # noqa: F401
