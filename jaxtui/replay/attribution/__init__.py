"""`why EXPR`: follows a finite value of a recording back to the inputs that it mostly comes from.

A recording and an expression come in, and an `Explanation` goes out. Start with `explaining`.
"""
