"""Annotation readers and the store of prepared face tracks."""
