// Hopper's GEMMs for weights that are integers.
#include "gemm.cuh"

NARROW_AND_WIDE(_affine4, Affine4)
NARROW_AND_WIDE(_two_level4, TwoLevel4)
NARROW_AND_WIDE(_table4, Table4)
NARROW_AND_WIDE(_int8, Int8)
