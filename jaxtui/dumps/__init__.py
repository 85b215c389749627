"""The file format of a saved stop, which docs/dump-format.md describes.

`writing` turns a `Stop` into a file, and `reading` a file into a `Stop`. Both use `container` for
the archive and `fields` for the JSON.
"""
