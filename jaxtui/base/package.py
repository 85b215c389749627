"""Where jaxtui itself is."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))


def is_jaxtuis(filename: str) -> bool:
    return filename.startswith(PACKAGE_FOLDER + os.sep)
