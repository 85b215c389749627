"""Decides whether a hit is a stop, has it shown, and acts on the answer.

`capture` hands a `Hit` to the process's `session.Session`. That picks a front end (`choosing`), and
then lets the program go on, step (`stepper`) or end (`quitting`).
"""
