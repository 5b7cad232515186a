"""Everything that is built on gRPC: channels, servers, TLS, streams and links."""
