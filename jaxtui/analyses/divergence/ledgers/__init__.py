"""Writes down every value of one side, with where it comes from and how much rounding it carries.

A JAX program, a PyTorch call or a dump comes in, and a `Ledger` goes out. Start with `ledger`.
"""
