"""The original's arithmetic to the last bit: tensor-core sums in C++, and the rest in NumPy."""
