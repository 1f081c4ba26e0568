# The programs that need the CUDA Toolkit.
