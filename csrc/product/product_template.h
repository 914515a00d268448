/* The product for one type and one instruction set. The includer defines NAME, Item, VECTOR_BYTES,
 * ATTRIBUTES, and FUSED(sum, x, y), which adds the products of two vectors with one rounding. */

ATTRIBUTES static void NAME(const arena_product *product, int64_t number) {
    typedef Item Vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
    enum { LANES = VECTOR_BYTES / sizeof(Item), WIDTH = 2 * LANES, HEIGHT = 6 };
    const int64_t rows = product->rows, depth = product->depth, columns = product->columns;
    const int64_t pitch = product->pitch;
    const Item *a = (const Item *)product->a + number * rows * depth;
    const Item *b = (const Item *)product->b + number * depth * columns;
    Item *c = (Item *)product->c + number * rows * pitch;
    Vector *panel = product->panel;

    for (int64_t first = 0; first < depth; first += ARENA_PRODUCT_DEPTH) {
        const int64_t terms = least(ARENA_PRODUCT_DEPTH, depth - first);
        const bool adds = product->adds || first > 0;
        for (int64_t column = 0; column < columns; column += WIDTH) {
            const int64_t width = least(WIDTH, columns - column);
            /* Side by side, the rows of `b` stay in the first cache whatever their distance. */
            for (int64_t k = 0; k < terms; k++) {
                const Item *from = b + (first + k) * columns + column;
                if (width == WIDTH) {
                    memcpy(&panel[2 * k], from, WIDTH * sizeof(Item));
                } else {
                    memset(&panel[2 * k], 0, WIDTH * sizeof(Item));
                    memcpy(&panel[2 * k], from, (size_t)width * sizeof(Item));
                }
            }
            for (int64_t row = 0; row < rows; row += HEIGHT) {
                /* Past the last row, that one is computed again and not stored. */
                const Item *from[HEIGHT];
                Vector sums[HEIGHT][2];
                UNROLLED for (int i = 0; i < HEIGHT; i++) {
                    from[i] = a + least(row + i, rows - 1) * depth + first;
                    sums[i][0] = sums[i][1] = (Vector){0};
                }
                for (int64_t k = 0; k < terms; k++) {
                    const Vector low = panel[2 * k], high = panel[2 * k + 1];
                    UNROLLED for (int i = 0; i < HEIGHT; i++) {
                        const Vector factor = from[i][k] - (Vector){0}; /* + would lose a -0 */
                        FUSED(sums[i][0], factor, low);
                        FUSED(sums[i][1], factor, high);
                    }
                }
                UNROLLED for (int i = 0; i < HEIGHT; i++) {
                    if (row + i >= rows) break;
                    Item *to = c + (row + i) * pitch + column;
                    if (width == WIDTH) {
                        Vector *whole = (Vector *)to;
                        if (adds) sums[i][0] += whole[0], sums[i][1] += whole[1];
                        whole[0] = sums[i][0], whole[1] = sums[i][1];
                    } else {
                        const Vector pair[2] = {sums[i][0], sums[i][1]};
                        Item part[WIDTH];
                        memcpy(part, pair, sizeof part);
                        for (int64_t j = 0; j < width; j++) to[j] = adds ? to[j] + part[j] : part[j];
                    }
                }
            }
        }
    }
}

#undef NAME
#undef Item
#undef FUSED
