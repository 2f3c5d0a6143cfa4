"""Requests to other machines: the HTTP and cloud clients, their retry, and resumable reading."""
