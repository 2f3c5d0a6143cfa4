"""The functions that a generated module calls. It gets a copy of the source of those that it needs.

So they use only NumPy and the imports of `source.IMPORTS`, and their names differ across these files. A
kernel's keywords are its operator's attributes and lifted parameters, with the same defaults. It never
writes to an argument. A tensor of rank 0 may be a NumPy scalar, and an integer of under 8 bits takes a byte.
"""
