import os

from hypothesis import settings

from tests.support.clouds import hide_clouds

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import
hide_clouds(os.environ)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
