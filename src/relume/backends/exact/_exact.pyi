from relume.arrays import Array

# c [B, M, N] += a [B, M, K] b [B, K, N]. uint8 arrays hold E4M3 codes, and uint16 ones halves.
def accumulate(a: Array, b: Array, c: Array, blackwell: bool, avx2: bool) -> None: ...
