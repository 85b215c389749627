"""The app's messages come in, and are answered from a `Debugger`. Start with `server`."""
