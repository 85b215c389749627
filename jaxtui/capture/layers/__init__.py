"""`jaxtui.layers`: records the output and the gradient of each module. Start with `hooks`."""
