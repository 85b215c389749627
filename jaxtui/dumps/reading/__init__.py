"""Makes a `Stop` of a file, and runs nothing that is in it. Start with `dump.Dump`."""
