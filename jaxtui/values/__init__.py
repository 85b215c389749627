"""What a stop is made of, and how its values read as text. Nothing here needs JAX."""
