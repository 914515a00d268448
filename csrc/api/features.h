/* What the CPU can do, for keys. cffi reads this file too. */
#pragma once

#include "base.h"

enum { ARENA_CPU_WORDS = 4 };

/* Bits for the instruction sets that compute, and none for what differs between two boots or two
 * cores of one machine. They are only ever compared. */
void arena_cpu_features(uint64_t *words);
