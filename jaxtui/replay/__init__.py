"""Runs one call again to explain it: where its NaN was born, and what each line held."""
