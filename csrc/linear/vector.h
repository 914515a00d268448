/* Every step of tiles.h in vector code, for the instruction set of the file that includes this one.
 *
 * That file first defines:
 * - STEP and INLINE, which start a function that may use its instructions;
 * - the vectors Floats, Doubles and Ints, of LANES floats, and TILE_VECTORS, how many of them in
 *   each of TILE_ROWS rows the registers hold;
 * - the small functions that C's vector operators lack, such as `fused` and `load_halves`;
 * - its dot product. `as_weights` subtracts `centre` from four codes in each lane, and `add_dots`
 *   adds their products with four codes of x. If it `has_short_dots`, these sums are pairs of
 *   16 bits until `whole_dots`. `rounded_vectors` is its TILE_VECTORS. */
#pragma once

#include "linear/vector_codes.h"
#include "linear/vector_floats.h"
#include "linear/vector_rounding.h"
