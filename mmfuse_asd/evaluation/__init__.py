"""The official metric, the benchmarks' categories and the missing-input protocol."""
