"""A policy's return, estimated from logged steps."""
