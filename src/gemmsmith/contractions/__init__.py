"""`einsum` and `tensordot`.

functions   the two, and where each kind of array goes
subscripts  NumPy's grammar, and the size of each index
order       which operands to contract first
arithmetic  the types of every step
network     the steps as `Contraction`s, and the layouts of what they make
slicing     taking several of them a slice at a time
steps       a back end's answer to each, or plain products if it takes no others
ready_call  running them
calls       finding those again for the next call like it
views       the contractions that only rearrange axes
weights     those with a packed or quantised operand
gradients   recording one in autograd
blocks      cutting one into parts: `lazy` for Dask arrays, and `mapped` for files
"""
