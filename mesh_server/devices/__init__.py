"""GPUs: which ones a process may use (`visible`), and which of them is a proc's own (`current`).

Nothing here starts CUDA before the user's code has, or imports torch before it is needed.
"""
