"""A registry behind a service, as its clients use it."""
