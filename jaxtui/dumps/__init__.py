"""The file format of a saved stop, which docs/dump-format.md describes, and its reader."""
