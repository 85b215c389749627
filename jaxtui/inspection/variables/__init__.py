"""Any value comes in, and a tree of `Row`s goes out, a level at a time. Start with `node`."""
