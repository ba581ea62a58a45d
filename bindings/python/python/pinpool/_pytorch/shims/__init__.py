"""The C++ through which PyTorch calls the pool, and the code that compiles and loads it."""
