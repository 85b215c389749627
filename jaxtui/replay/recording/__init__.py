"""A call comes in, and a `Recording` of what each line held goes out.

`marking` traces the call again with a mark before each line. `recorder` is the observer that reads
the marks, and holds the replay to the compiled call. Start with `recorder`.
"""
