/* run_kernel BITS BLOCK SCALES ROWS LENGTH: reads the weights, and writes each kernel's results. */
#include <stdio.h>
#include <stdlib.h>

#include "quantize.h"

int main(int count, char **arguments) {
    if (count != 6) return 2;
    quantize_format format = {atoi(arguments[1]), (size_t)atoi(arguments[2]), atoi(arguments[3])};
    size_t rows = (size_t)atoi(arguments[4]), length = (size_t)atoi(arguments[5]);
    size_t blocks = rows * ((length + format.block - 1) / format.block);
    size_t bytes = blocks * format.block * (size_t)format.bits / 8;
    float *weights = malloc(rows * length * sizeof(float)),
          *scales = malloc(blocks * sizeof(float));
    double *squares = malloc(rows * 2 * sizeof(double));
    uint8_t *codes = malloc(bytes);
    if (fread(weights, sizeof(float), rows * length, stdin) != rows * length) return 1;

    const quantize_kernel *kernel;
    for (int index = 0; (kernel = quantize_kernel_at(index)); index++) {
        kernel->codes(format, weights, rows, length, codes);
        kernel->scales(format, weights, rows, length, scales);
        kernel->squares(format, weights, rows, length, squares);
        fprintf(stderr, "%s\n", kernel->name);
        fwrite(codes, 1, bytes, stdout);
        fwrite(scales, sizeof(float), blocks, stdout);
        fwrite(squares, sizeof(double), rows * 2, stdout);
    }
    free(weights), free(scales), free(squares), free(codes);
}
