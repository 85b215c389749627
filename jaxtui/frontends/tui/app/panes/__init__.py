"""One file for each pane. A pane is handed its part of a message, and draws it."""
