"""Where jaxtui itself is."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
