/* Computes a piece of y tile by tile, while memory fetches the weights of the next. */
#include "linear/job.h"

enum {
    ROUNDED_RUN = 2048,       /* inputs whose codes stay in the second cache for a whole band */
    MOST_AT_ONCE = 256 << 10, /* bytes that are asked for before any is read */
};

typedef struct {
    const Job *job;
    float *workspace;
    int64_t row, rows, column, columns;
    Strip weights, up;
    float factors[STRIP], bias[STRIP];
    const char *ahead; /* the next piece's weights */
    int64_t ahead_bytes;
} Piece;

static int64_t panels_in(const Job *job, int64_t strip) {
    return least(PANELS, parts_of(job->linear.matrix.outputs, ARENA_PANEL) - strip * PANELS);
}

static Strip strip_of_matrix(const Job *job, int64_t number) {
    const arena_matrix *matrix = &job->linear.matrix;
    Strip strip = {.format = matrix->format, .scale_format = matrix->scale_format};
    strip.panels = (int)panels_in(job, number);
    strip.pitch = ARENA_PANEL * bits_of(matrix->format) / 8;
    for (int i = 0; i < PANELS; i++) {
        const int64_t panel = number * PANELS + least(i, strip.panels - 1);
        strip.values[i] = (const char *)matrix->values + panel * job->sizes.values;
        if (!has_codes(matrix->format)) continue;
        strip.block_bits = __builtin_ctzll((uint64_t)matrix->block);
        strip.scales[i] = (const char *)matrix->scales + panel * job->sizes.scales;
        if (matrix->zero_points)
            strip.zero_points[i] = matrix->zero_points + panel * job->sizes.zero_points;
    }
    return strip;
}

/* A whole last panel would reach past the end of `up`, so a strip with a part of one is copied. */
static Strip strip_of_up(const Piece *piece) {
    const arena_linear *linear = &piece->job->linear;
    const int64_t outputs = linear->matrix.outputs, size = piece->columns * (int64_t)sizeof(float);
    const float *up = linear->up + piece->column;
    if (piece->columns % ARENA_PANEL == 0) {
        for (int64_t r = 0; r < linear->rank; r++) prefetch(up + r * outputs, size);
        return strip_of_floats(up, piece->columns, ARENA_PANEL, outputs);
    }
    float *copy = piece->workspace + piece->job->up_at;
    memset(copy, 0, (size_t)linear->rank * STRIP * sizeof(float));
    for (int64_t r = 0; r < linear->rank; r++)
        memcpy(copy + r * STRIP, up + r * outputs, (size_t)size);
    return strip_of_floats(copy, piece->columns, ARENA_PANEL, STRIP);
}

static void read_factors_and_bias(Piece *piece) {
    const arena_linear *linear = &piece->job->linear;
    const int64_t column = piece->column, columns = piece->columns;
    for (int i = 0; i < STRIP; i++) piece->factors[i] = linear->alpha, piece->bias[i] = -0.0f;
    if (linear->output_scales)
        for (int64_t i = 0; i < columns; i++)
            piece->factors[i] *= linear->output_scales[column + i];
    if (linear->bias) memcpy(piece->bias, linear->bias + column, (size_t)columns * sizeof(float));
}

/* The last run of a tile, and all that follows it while its sums are in the first cache. */
static void complete_tile(const Piece *piece, void (*multiply)(const Tile *), const Tile *tile) {
    const Job *job = piece->job;
    const arena_linear *linear = &job->linear;
    const int64_t y_pitch = linear->matrix.outputs;
    float *y = linear->y + tile->row * y_pitch + piece->column;
    for (int row = 0; row < tile->rows; row++)
        for (int64_t at = 0; at < piece->columns; at += LINE / (int64_t)sizeof(float))
            __builtin_prefetch(y + row * y_pitch + at, 1);

    multiply(tile);
    if (job->rounds) job->steps->add_outliers(tile);
    for (int64_t first = 0; first < linear->rank; first += ARENA_RUN) {
        Tile low_rank = *tile;
        low_rank.strip = &piece->up, low_rank.first = first;
        low_rank.count = least(ARENA_RUN, linear->rank - first);
        low_rank.x = job->projected + tile->row * linear->rank + first;
        low_rank.x_pitch = linear->rank, low_rank.adds = true, low_rank.ahead.count = 0;
        job->steps->multiply(&low_rank);
    }
    job->steps->finish(&(Results){tile->sums, piece->factors, piece->bias, tile->rows,
                                  piece->columns, y, y_pitch});
}

static void unpack(const Piece *piece, const Tile *tile, float *to) {
    const arena_matrix *matrix = &piece->job->linear.matrix;
    if (matrix->outputs >= ARENA_PANEL) {
        piece->job->steps->unpack(tile, to);
        return;
    }
    memset(to, 0, (size_t)tile->count * ARENA_PANEL * sizeof(float));
    for (int64_t i = 0; i < matrix->outputs; i++)
        read_weights(matrix, i, tile->first, tile->count, to + i, ARENA_PANEL);
}

/* Adds so many of all `inputs` to the band's sums. Its tiles share out this run's part of the
 * requests for the next piece's weights. */
static void multiply_run(const Piece *piece, int64_t first, int64_t count, int64_t inputs) {
    const Job *job = piece->job;
    const int64_t x_pitch = job->linear.matrix.inputs;
    const float *x = job->linear.x + piece->row * x_pitch + first;
    Tile tile = {.x = x,
                 .strip = &piece->weights,
                 .first = first,
                 .count = count,
                 .x_pitch = x_pitch,
                 .rounded = &job->rounded,
                 .sums = piece->workspace,
                 .sums_pitch = STRIP,
                 .adds = first > 0,
                 .ahead.is_non_temporal = prefers_non_temporal()};
    float *floats = piece->workspace + job->unpacked_at;
    Strip unpacked;
    if (job->unpacks) {
        unpack(piece, &tile, floats);
        unpacked = strip_of_floats(floats, piece->columns, PANEL_FLOATS, ARENA_PANEL);
        tile.strip = &unpacked, tile.first = 0;
    }
    int64_t share = 0;
    if (piece->ahead_bytes) {
        const int64_t per_input = piece->ahead_bytes / inputs;
        const int64_t chunks =
            job->rounds ? count >> job->rounded.group_bits : parts_of(count, CHUNK);
        share = parts_of(count * per_input, parts_of(piece->rows, TILE_ROWS));
        const int64_t per_chunk = parts_of(share, chunks * tile.strip->panels);
        const int64_t lines = parts_of(per_chunk, LINE);
        tile.ahead.next = piece->ahead + first * per_input;
        tile.ahead.step = parts_of(per_chunk, lines), tile.ahead.count = lines;
    }

    void (*multiply)(const Tile *) =
        job->rounds ? job->steps->multiply_rounded : job->steps->multiply;
    for (int64_t done = 0; done < piece->rows; done += TILE_ROWS) {
        tile.row = piece->row + done, tile.rows = (int)least(TILE_ROWS, piece->rows - done);
        tile.x = x + done * x_pitch;
        tile.sums = piece->workspace + (count < inputs ? done * STRIP : 0);
        if (first + count < inputs)
            multiply(&tile);
        else
            complete_tile(piece, multiply, &tile);
        if (share) tile.ahead.next += share;
    }
}

/* Memory is fastest when it is asked in order. So while one strip's panels are read side by side,
 * the next strip is asked for from its start to its end. */
static void look_ahead(Piece *piece, int64_t next_strip, bool is_first) {
    const Job *job = piece->job;
    const PanelSizes sizes = job->sizes;
    const Strip *own = &piece->weights;
    piece->ahead_bytes = 0;
    if (job->rounds && piece->rows == 1) { /* it reads in order, and asks for itself */
        if (is_first) prefetch(own->scales[0], ROW_AHEAD / 8), prefetch(own->values[0], ROW_AHEAD);
        return;
    }
    if (is_first) {
        prefetch(own->scales[0], own->panels * sizes.scales);
        prefetch(own->values[0], least(own->panels * sizes.values, MOST_AT_ONCE));
    }
    if (next_strip < 0) return;
    const Strip next = strip_of_matrix(job, next_strip);
    prefetch(next.scales[0], next.panels * sizes.scales);
    piece->ahead = next.values[0], piece->ahead_bytes = next.panels * sizes.values;
}

void compute_pieces(const Job *job, float *workspace, int64_t first, int64_t end) {
    const arena_linear *linear = &job->linear;
    const int64_t inputs = job->rounds ? job->rounded.inputs : linear->matrix.inputs;
    Piece piece = {.job = job, .workspace = workspace};
    for (int64_t number = first; number < end; number++) {
        const int64_t strip = number % job->strips;
        piece.row = number / job->strips * job->band_rows, piece.column = strip * STRIP;
        piece.rows = least(job->band_rows, linear->rows - piece.row);
        piece.columns = least(STRIP, linear->matrix.outputs - piece.column);
        piece.weights = strip_of_matrix(job, strip);
        look_ahead(&piece, number + 1 < end ? (strip + 1) % job->strips : -1, number == first);
        if (linear->rank) piece.up = strip_of_up(&piece);
        if (number == first || linear->bias || linear->output_scales) read_factors_and_bias(&piece);

        const int64_t run = !job->rounds             ? ARENA_RUN
                            : piece.rows > TILE_ROWS ? ROUNDED_RUN
                                                     : inputs;
        int64_t done = 0;
        do multiply_run(&piece, done, least(run, inputs - done), inputs);
        while ((done += run) < inputs);
    }
}
