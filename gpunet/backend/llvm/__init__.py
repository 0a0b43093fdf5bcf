"""LLVM as a back end: a graph of tensors becomes machine code for this processor.

graph --fusion, primitives--> kernels --schedule--> tiled loops --emit--> LLVM IR --jit--> code
`driver` puts the kernels in a loop over samples, `program` calls it, and `pool` shares it out.
"""
