"""Finds the values of one ledger in another, whatever their names, order and layout.

`matcher` says which values agree. `guesses` proposes, for one that does not, what it should have
been. Both rest on `layouts`, and on `gaps` for what counts as the same. Start with `matcher`.
"""
