"""Draws summaries as text: rows, tables, histograms and curves.

Values from `stops` come in, and lines of `spans` go out, the same for every front end. It loads no
NumPy, since the app's process uses it too.
"""
