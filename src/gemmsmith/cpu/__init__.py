"""The CPU back end: kernels compiled with LLVM for this machine, and run on a pool of threads."""

from gemmsmith.cpu.threads import exchange_limit, get_num_threads, set_num_threads, share_openmp

__all__ = ["exchange_limit", "get_num_threads", "set_num_threads", "share_openmp"]
