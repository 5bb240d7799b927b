"""From a traced function to machine code, through LLVM."""
