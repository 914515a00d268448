#pragma once

#include "quantize.h"

/* NULL where the CPU lacks the instructions. */
const quantize_kernel *quantize_avx2(void);
const quantize_kernel *quantize_neon(void);
