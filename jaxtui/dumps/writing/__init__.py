"""Makes a file of a `Stop`, within a bound on its size. Start with `dump.write_dump`."""
