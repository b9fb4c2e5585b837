"""Layouts, kernels and device choice. Knows torch and the native module, and nothing of quanto."""
