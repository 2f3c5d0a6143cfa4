"""The HTTP service. Worker processes load `reader_tasks` from here, so this imports nothing."""
