"""Generated programs, run plain and under each way of debugging them. All runs must agree.

`python -m tests.differential FIRST LAST` does that for a range of seeds.
"""
