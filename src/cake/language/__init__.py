"""The tracing front end: ordinary Python that records IR as it runs."""
