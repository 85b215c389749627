"""Finds the models among a stop's variables (`search`), and makes rows of them (`table`)."""
