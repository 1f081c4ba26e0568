"""Runs Triton kernels as ATen ops, so that the emulator and a watch see inside them.

Triton's own front end turns a kernel into its IR, which has exact types and source lines, and
needs no GPU. `interpreter` walks that IR for many programs of the grid at once.
"""
