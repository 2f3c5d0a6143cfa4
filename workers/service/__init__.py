"""The HTTP service. Worker processes load `reading` from here, so this imports nothing."""
