"""Models, as the Model tab and the `model` command show them."""
