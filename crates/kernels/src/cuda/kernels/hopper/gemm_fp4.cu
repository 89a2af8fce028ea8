// Hopper's GEMMs for weights that are 4-bit floats.
#include "gemm.cuh"

NARROW_AND_WIDE(_mxfp4, Mxfp4)
NARROW_AND_WIDE(_nvfp4, Nvfp4)
