"""Rendering only: terminal views, the HTML page and the trace file."""
