"""The fast path: a call like an earlier one is checked and run by native code alone.

That code knows none of `matmul`'s rules. It is taught them, by running the Python path once more
on numbers that record what is asked of them. Any later call that gives the same answers would take
the same way through Python, whatever its sizes, and so needs only the recorded arithmetic.

symbols      integers that record
lessons      a call's arguments as such integers, and what is then to be done
memory       all that has been learnt, as a tree of instructions
interpreter  the native function that walks it
"""

from gemmsmith.planning.repeating.memory import Memory

__all__ = ["Memory"]
