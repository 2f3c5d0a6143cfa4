import os

from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
