"""From a call's arguments to a kernel that is ready to run, and back to the result.

options     the keywords that are neither arrays nor numbers
shapes      NumPy's rules for axes, broadcasting and the result's order
elements    the types of the product, the accumulator and the result
estimation  integer sums that may pass 64 bits, as two products
preparation all of those together: a Problem, and a back end's answer to it
ready_call  running that answer
calls       finding it again for the next call like it
groups      the same for grouped products
gradients   recording a product of PyTorch tensors in autograd
dynamo      staying out of torch.compile's graphs
handoff     the products that are left to NumPy
"""
