"""The HTTP transport: it decodes requests, passes them to the service, and encodes the replies."""
