/* Cuts a product into tiles, and shares them out among threads.
 *
 * First each row of x is prepared: widened, rounded, and projected for the low-rank term. Then each
 * piece of y, a band of rows by one strip, is computed by one thread alone. */
#include <stdatomic.h>

#include "linear/scalars.h"

enum {
    BAND_ROWS = 43 * TILE_ROWS,
    SLAB_ROWS = 4 * BAND_ROWS, /* prepared at a time, which bounds the scratch memory */
    ROUNDED_RUN = 2048,
    PANEL_FLOATS = ARENA_RUN * ARENA_PANEL,
    /* Less work than this is done sooner than another thread hears of it. */
    WEIGHTS_FOR_A_THREAD = 1 << 16,
    INPUTS_FOR_A_THREAD = 1 << 14,
    /* A thread starts with weights that nobody has asked memory for, so it takes no fewer. */
    WEIGHTS_AT_A_TIME = 1 << 21,
    NEAR_AHEAD = 4096,
};

/* The memory of one thread. */
typedef struct {
    float *sums;     /* [band_rows, STRIP] */
    float *unpacked; /* [PANELS, ARENA_RUN, ARENA_PANEL] */
    /* The weights to ask for during the piece, and how many bytes of them. */
    const char *ahead;
    int64_t ahead_bytes;
} Workspace;

typedef struct {
    arena_linear linear; /* the rows of one slab */
    const Instructions *steps;
    PanelSizes sizes;
    bool rounds, unpacks;
    const float *x;
    float *widened, *projected;
    Rounded rounded;
    int64_t workers, preparers, band_rows, strips, pieces, least_pieces;
    float *workspaces;
    int64_t workspace_size, sums_size; /* in floats */
    _Alignas(LINE) _Atomic int64_t next_piece;
} Job;

static void *take(uintptr_t *next, int64_t size) {
    const uintptr_t start = (*next + LINE - 1) / LINE * LINE;
    *next = start + (uintptr_t)size;
    return (void *)start;
}

static int64_t workers_for(const arena_threads *threads, double work, int64_t most) {
    most = least(most, threads ? threads->count : 1);
    return work < 2 || most < 2 ? 1 : work < (double)most ? (int64_t)work : most;
}

/* Lays the job's arrays out from `scratch` on, and gives their end. */
static uintptr_t plan(Job *job, const arena_linear *linear, const arena_threads *threads,
                      uintptr_t scratch) {
    const arena_matrix *matrix = &linear->matrix;
    const int64_t rows = least(linear->rows, SLAB_ROWS), inputs = matrix->inputs;
    *job = (Job){.linear = *linear, .steps = instructions_in_use(), .sizes = panel_sizes(matrix)};
    job->rounds = linear->rounds && has_codes(matrix->format) && matrix->outputs >= ARENA_PANEL &&
                  inputs <= INT32_MAX;
    job->strips = parts_of(matrix->outputs, STRIP);
    const double weights = (double)matrix->outputs * (double)inputs * (double)parts_of(rows, 4);
    job->workers = workers_for(threads, weights / WEIGHTS_FOR_A_THREAD,
                               job->strips * parts_of(rows, TILE_ROWS));

    if (linear->format != ARENA_FLOAT32) job->widened = take(&scratch, rows * inputs * 4);
    job->projected = take(&scratch, rows * linear->rank * 4);
    if (job->rounds) {
        Rounded *rounded = &job->rounded;
        rounded->inputs = parts_of(inputs, matrix->block) * matrix->block;
        rounded->group_bits = __builtin_ctzll((uint64_t)least(matrix->block, GROUP));
        rounded->is_split = matrix->format == ARENA_UINT4;
        const int64_t groups =
            parts_of(rows, TILE_ROWS) * TILE_ROWS * rounded->inputs >> rounded->group_bits;
        rounded->groups = take(&scratch, groups * (int64_t)sizeof(Group));
        rounded->outliers = take(&scratch, rows * outlier_pitch(rounded) * 4);
    }
    job->unpacks = !job->rounds && (matrix->outputs < ARENA_PANEL ||
                                    (matrix->format != ARENA_FLOAT32 && rows > PACKED_ROWS));
    const bool copies_up = linear->rank && matrix->outputs % ARENA_PANEL;
    job->sums_size = least(rows, BAND_ROWS) * STRIP;
    job->workspace_size = job->sums_size + (job->unpacks || copies_up ? PANELS * PANEL_FLOATS : 0);
    job->workspaces = take(&scratch, job->workers * job->workspace_size * 4);
    return scratch;
}

static void prepare_rows(void *argument, size_t task) {
    const Job *job = argument;
    const arena_linear *linear = &job->linear;
    const int64_t inputs = linear->matrix.inputs, rank = linear->rank;
    const int64_t end = linear->rows * ((int64_t)task + 1) / job->preparers;
    for (int64_t row = linear->rows * (int64_t)task / job->preparers; row < end; row++) {
        const int64_t at = row * inputs;
        if (linear->format != ARENA_FLOAT32)
            job->steps->widen((const uint16_t *)linear->x + at, inputs, job->widened + at);
        if (job->rounds) job->steps->round_row(job->x + at, inputs, &job->rounded, row);
        if (rank)
            job->steps->project(job->x + at, linear->down, inputs, rank,
                                job->projected + row * rank);
    }
}

static Strip strip_of_matrix(const Job *job, int64_t column, int64_t columns) {
    const arena_matrix *matrix = &job->linear.matrix;
    Strip strip = {.format = matrix->format, .scale_format = matrix->scale_format};
    strip.panels = (int)parts_of(columns, ARENA_PANEL);
    strip.pitch = has_codes(matrix->format) ? LINE : ARENA_PANEL * bits_of(matrix->format) / 8;
    for (int i = 0; i < PANELS; i++) {
        const int64_t panel = column / ARENA_PANEL + least(i, strip.panels - 1);
        strip.values[i] = (const char *)matrix->values + panel * job->sizes.values;
        if (!has_codes(matrix->format)) continue;
        strip.block_bits = __builtin_ctzll((uint64_t)matrix->block);
        strip.scales[i] = (const char *)matrix->scales + panel * job->sizes.scales;
        if (matrix->zero_points)
            strip.zero_points[i] = matrix->zero_points + panel * job->sizes.zero_points;
    }
    return strip;
}

/* Runs `multiply` over a band of any height. Its tiles share out the requests for `ahead_bytes`,
 * while each reads so many chunks or groups of every panel. */
static void multiply_band(void (*multiply)(const Tile *), const Tile *band, int64_t chunks,
                          const char *ahead, int64_t ahead_bytes) {
    const int64_t share = ahead_bytes / parts_of(band->rows, TILE_ROWS);
    const int64_t per_chunk = parts_of(share, chunks * band->strip->panels);
    const int64_t count = parts_of(per_chunk, LINE);
    Tile tile = *band;
    tile.ahead = (Ahead){ahead, count ? parts_of(per_chunk, count) : 0, count};
    for (int done = 0; done < band->rows; done += TILE_ROWS) {
        tile.rows = (int)least(TILE_ROWS, band->rows - done);
        multiply(&tile);
        tile.x += tile.rows * tile.x_pitch, tile.row += tile.rows, tile.sums += tile.rows * STRIP;
        tile.ahead.next += share;
    }
}

/* sums = x W */
static void multiply_rounded(const Job *job, const Workspace *workspace, Tile band) {
    const int64_t inputs = job->rounded.inputs;
    const int64_t run = band.rows > TILE_ROWS ? ROUNDED_RUN : inputs;
    const int64_t ahead_per_input = workspace->ahead_bytes / inputs;
    for (; band.first < inputs; band.first += run, band.adds = true) {
        band.count = least(run, inputs - band.first);
        multiply_band(job->steps->multiply_rounded, &band, band.count >> job->rounded.group_bits,
                      workspace->ahead + band.first * ahead_per_input,
                      band.count * ahead_per_input);
    }
    job->steps->add_outliers(&band);
}

static void multiply_floats(const Job *job, const Workspace *workspace, Tile band,
                            int64_t columns) {
    const arena_matrix *matrix = &job->linear.matrix;
    const Strip *stored = band.strip;
    const Strip unpacked = strip_of_floats(workspace->unpacked, columns, PANEL_FLOATS, ARENA_PANEL);
    const int64_t ahead_per_input = workspace->ahead_bytes / matrix->inputs;
    for (int64_t first = 0; first < matrix->inputs; first += ARENA_RUN) {
        band.strip = stored, band.first = first;
        band.count = least(ARENA_RUN, matrix->inputs - first);
        if (matrix->outputs < ARENA_PANEL) {
            memset(workspace->unpacked, 0, (size_t)band.count * ARENA_PANEL * sizeof(float));
            for (int64_t i = 0; i < columns; i++)
                read_weights(matrix, i, first, band.count, workspace->unpacked + i, ARENA_PANEL);
        } else if (job->unpacks) {
            job->steps->unpack(&band, workspace->unpacked);
        }
        if (job->unpacks) band.strip = &unpacked, band.first = 0;
        multiply_band(job->steps->multiply, &band, parts_of(band.count, CHUNK),
                      workspace->ahead + first * ahead_per_input, band.count * ahead_per_input);
        band.x += band.count, band.adds = true;
    }
}

/* sums += (x down^T) up */
static void add_low_rank(const Job *job, const Workspace *workspace, Tile band, int64_t column,
                         int64_t columns) {
    const int64_t rank = job->linear.rank, outputs = job->linear.matrix.outputs;
    for (int64_t first = 0; first < rank; first += ARENA_RUN) {
        const float *up = job->linear.up + first * outputs + column;
        Strip strip = strip_of_floats(up, columns, ARENA_PANEL, outputs);
        band.strip = &strip, band.count = least(ARENA_RUN, rank - first), band.adds = true;
        band.x = job->projected + band.row * rank + first, band.x_pitch = rank;
        if (columns % ARENA_PANEL) { /* a whole panel would reach past the end of `up` */
            memset(workspace->unpacked, 0, (size_t)band.count * STRIP * sizeof(float));
            for (int64_t r = 0; r < band.count; r++)
                memcpy(workspace->unpacked + r * STRIP, up + r * outputs,
                       (size_t)columns * sizeof(float));
            strip = strip_of_floats(workspace->unpacked, columns, ARENA_PANEL, STRIP);
        }
        multiply_band(job->steps->multiply, &band, 1, (const char *)up, 0);
    }
}

static void finish(const Job *job, const Tile *band, int64_t column, int64_t columns) {
    const arena_linear *linear = &job->linear;
    const int64_t item = bits_of(linear->format) / 8, y_pitch = linear->matrix.outputs * item;
    float factors[STRIP], bias[STRIP];
    for (int i = 0; i < STRIP; i++) factors[i] = linear->alpha, bias[i] = -0.0f;
    if (linear->output_scales)
        for (int64_t i = 0; i < columns; i++) factors[i] *= linear->output_scales[column + i];
    if (linear->bias && linear->format == ARENA_FLOAT32)
        memcpy(bias, (const float *)linear->bias + column, (size_t)columns * sizeof(float));
    else if (linear->bias)
        job->steps->widen((const uint16_t *)linear->bias + column, columns, bias);
    char *y = (char *)linear->y + band->row * y_pitch + column * item;
    job->steps->finish(
        &(Results){band->sums, factors, bias, band->rows, columns, linear->format, y, y_pitch});
}

static void prefetch(const void *from, int64_t size) {
    for (int64_t at = 0; at < size; at += LINE) __builtin_prefetch((const char *)from + at, 0, 2);
}

/* Memory is fastest when it is asked in order. So while one strip's panels are read side by side,
 * the next strip is asked for from its start to its end. */
static void look_ahead(const Job *job, Workspace *workspace, int64_t strip, bool is_first,
                       bool is_last) {
    const arena_matrix *matrix = &job->linear.matrix;
    const int64_t panels = parts_of(matrix->outputs, ARENA_PANEL), next = (strip + 1) % job->strips;
    const int64_t own = least(PANELS, panels - strip * PANELS);
    const int64_t later = is_last ? 0 : least(PANELS, panels - next * PANELS);
    const char *values = matrix->values;
    if (has_codes(matrix->format)) {
        const char *scales = matrix->scales;
        if (is_first)
            prefetch(scales + strip * PANELS * job->sizes.scales, own * job->sizes.scales);
        prefetch(scales + next * PANELS * job->sizes.scales, later * job->sizes.scales);
    }
    if (job->rounds && job->linear.rows == 1) { /* it reads in order itself */
        workspace->ahead = values + strip * PANELS * job->sizes.values + NEAR_AHEAD;
        workspace->ahead_bytes = own * job->sizes.values;
        if (is_first) prefetch(workspace->ahead - NEAR_AHEAD, NEAR_AHEAD);
        return;
    }
    if (is_first)
        prefetch(values + strip * PANELS * job->sizes.values,
                 least(own * job->sizes.values, 1 << 18));
    workspace->ahead = values + next * PANELS * job->sizes.values;
    workspace->ahead_bytes = later * job->sizes.values;
}

static void compute_piece(const Job *job, const Workspace *workspace, int64_t piece) {
    const arena_matrix *matrix = &job->linear.matrix;
    const int64_t row = piece / job->strips * job->band_rows, column = piece % job->strips * STRIP;
    const int64_t columns = least(STRIP, matrix->outputs - column);
    const Strip strip = strip_of_matrix(job, column, columns);
    const Tile band = {
        .strip = &strip,
        .rows = (int)least(job->band_rows, job->linear.rows - row),
        .x = job->x + row * matrix->inputs,
        .x_pitch = matrix->inputs,
        .rounded = &job->rounded,
        .row = row,
        .sums = workspace->sums,
        .sums_pitch = STRIP,
    };
    if (!matrix->inputs)
        memset(band.sums, 0, (size_t)band.rows * STRIP * sizeof(float));
    else if (job->rounds)
        multiply_rounded(job, workspace, band);
    else
        multiply_floats(job, workspace, band, columns);
    add_low_rank(job, workspace, band, column, columns);
    finish(job, &band, column, columns);
}

/* Takes neighbouring pieces, so that it reads weights in order, and ever fewer, so that all threads
 * end together. */
static void compute_pieces(void *argument, size_t worker) {
    Job *job = argument;
    float *memory = job->workspaces + (int64_t)worker * job->workspace_size;
    Workspace workspace = {.sums = memory, .unpacked = memory + job->sums_size};
    for (int64_t first = job->next_piece; first < job->pieces;) {
        const int64_t share = parts_of(job->pieces - first, 2 * job->workers - 1);
        const int64_t end =
            least(job->pieces, first + (share > job->least_pieces ? share : job->least_pieces));
        if (!atomic_compare_exchange_weak(&job->next_piece, &first, end)) continue;
        for (int64_t piece = first; piece < end; piece++) {
            look_ahead(job, &workspace, piece % job->strips, piece == first, piece == end - 1);
            compute_piece(job, &workspace, piece);
        }
        first = job->next_piece;
    }
}

size_t arena_linear_scratch(const arena_linear *linear, const arena_threads *threads) {
    Job job;
    return plan(&job, linear, threads, 0) + LINE;
}

void arena_linear_run(const arena_linear *linear, const arena_threads *threads, void *scratch) {
    const int64_t inputs = linear->matrix.inputs, outputs = linear->matrix.outputs;
    const int64_t item = bits_of(linear->format) / 8;
    Job job;
    plan(&job, linear, threads, (uintptr_t)scratch);
    for (int64_t row = 0; outputs && row < linear->rows; row += SLAB_ROWS) {
        const int64_t rows = job.linear.rows = least(SLAB_ROWS, linear->rows - row);
        job.linear.x = (const char *)linear->x + row * inputs * item;
        job.linear.y = (char *)linear->y + row * outputs * item;
        job.x = linear->format == ARENA_FLOAT32 ? job.linear.x : job.widened;
        if (job.rounds || linear->rank || linear->format != ARENA_FLOAT32) {
            job.preparers =
                workers_for(threads, (double)(rows * inputs) / INPUTS_FOR_A_THREAD, rows);
            run_tasks(threads, prepare_rows, &job, job.preparers);
        }
        /* With few strips, only more bands give every thread work. */
        int64_t bands = parts_of(rows, BAND_ROWS);
        if (bands * job.strips < job.workers) bands = parts_of(job.workers, job.strips);
        job.band_rows = least(rows, parts_of(parts_of(rows, bands), TILE_ROWS) * TILE_ROWS);
        job.pieces = parts_of(rows, job.band_rows) * job.strips;
        job.least_pieces = least(parts_of(job.pieces, job.workers),
                                 WEIGHTS_AT_A_TIME / (job.band_rows * STRIP * inputs + 1));
        job.next_piece = 0;
        run_tasks(threads, compute_pieces, &job, job.workers);
    }
}
