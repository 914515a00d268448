/* Plans a product's memory, and shares its work out among threads. */
#include "linear/job.h"

enum {
    BAND_ROWS = 43 * TILE_ROWS,
    SHORT_BAND_ROWS = 20 * TILE_ROWS, /* still enough to hide the reading of its weights */
    PIECES_FOR_A_THREAD = 32,
    ROWS_AT_A_TIME = 4 * BAND_ROWS, /* which bounds the scratch memory */
    /* Less work than this is done sooner than another thread hears of it. */
    WEIGHTS_FOR_A_THREAD = 1 << 16,
    INPUTS_FOR_A_THREAD = 1 << 14,
    /* A thread starts on weights that nobody has asked memory for, so it takes no less work. */
    WEIGHTS_AT_A_TIME = 1 << 21,
};

static void *take(uintptr_t *next, int64_t count, size_t item) {
    const uintptr_t start = (*next + LINE - 1) / LINE * LINE;
    *next = start + (uintptr_t)count * item;
    return (void *)start;
}

static int64_t tasks_for(const arena_threads *threads, double work, int64_t limit) {
    limit = least(limit, threads ? threads->count : 1);
    return work < 2 || limit < 2 ? 1 : work < (double)limit ? (int64_t)work : limit;
}

/* Lays the job's arrays out from `scratch` on, and gives their end. */
static uintptr_t plan(Job *job, const arena_linear *linear, const arena_threads *threads,
                      uintptr_t scratch) {
    const arena_matrix *matrix = &linear->matrix;
    const int64_t rows = least(linear->rows, ROWS_AT_A_TIME), inputs = matrix->inputs;
    const bool is_narrow = matrix->outputs < ARENA_PANEL;
    *job = (Job){.linear = *linear, .steps = instructions_in_use(), .sizes = panel_sizes(matrix)};
    job->rounds = linear->rounds && has_codes(matrix->format) && !is_narrow && inputs > 0 &&
                  inputs <= INT32_MAX;
    job->unpacks =
        is_narrow || (!job->rounds && matrix->format != ARENA_FLOAT32 && rows > PACKED_ROWS);
    job->strips = parts_of(matrix->outputs, STRIP);
    const double weights = (double)matrix->outputs * (double)inputs * (double)parts_of(rows, 4);
    job->workers =
        tasks_for(threads, weights / WEIGHTS_FOR_A_THREAD, job->strips * parts_of(rows, TILE_ROWS));

    job->projected = take(&scratch, rows * linear->rank, sizeof(float));
    if (job->rounds) {
        Rounded *rounded = &job->rounded;
        rounded->inputs = parts_of(inputs, matrix->block) * matrix->block;
        rounded->group_bits = __builtin_ctzll((uint64_t)least(matrix->block, GROUP));
        rounded->headroom = matrix->format == ARENA_UINT4 ? 4 : 3; /* coarse weights hide more */
        rounded->is_split = matrix->format == ARENA_UINT4;
        const int64_t groups = parts_of(rows, TILE_ROWS) * (rounded->inputs >> rounded->group_bits);
        rounded->groups = take(&scratch, groups * TILE_ROWS, sizeof(Group));
        rounded->outliers = take(&scratch, rows * most_outliers(rounded), sizeof(Outlier));
        rounded->outlier_counts = take(&scratch, rows, sizeof(int32_t));
    }
    job->unpacked_at = parts_of(least(rows, BAND_ROWS), TILE_ROWS) * TILE_ROWS * STRIP;
    job->up_at = job->unpacked_at + (job->unpacks ? PANELS * PANEL_FLOATS : 0);
    job->workspace_floats = job->up_at + (matrix->outputs % ARENA_PANEL ? linear->rank * STRIP : 0);
    job->workspaces = take(&scratch, job->workers * job->workspace_floats, sizeof(float));
    return scratch;
}

static void prepare_rows(void *argument, size_t task) {
    const Job *job = argument;
    const arena_linear *linear = &job->linear;
    const int64_t inputs = linear->matrix.inputs, rank = linear->rank;
    const int64_t end = linear->rows * ((int64_t)task + 1) / job->preparers;
    prefetch(linear->down, rank * inputs * (int64_t)sizeof(float));
    for (int64_t row = linear->rows * (int64_t)task / job->preparers; row < end; row++) {
        const float *x = linear->x + row * inputs;
        if (job->rounds) job->steps->round_row(x, inputs, &job->rounded, row);
        if (rank) job->steps->project(x, linear->down, inputs, rank, job->projected + row * rank);
    }
}

/* The last tile may compute them, and stray bits as floats can be slow. */
static void clear_spare_rows(const Rounded *rounded, int64_t rows) {
    for (int64_t k = 0; k < rounded->inputs; k += 1 << rounded->group_bits)
        memset(group_at(rounded, rows, k), 0,
               (size_t)(TILE_ROWS - rows % TILE_ROWS) * sizeof(Group));
}

static int64_t most(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* Takes neighbouring pieces, so that it reads weights in order, and ever fewer, so that all threads
 * end together. While no other takes any, there are fewer threads than guessed: it takes more. */
static void take_pieces(void *argument, size_t worker) {
    Job *job = argument;
    float *workspace = job->workspaces + (int64_t)worker * job->workspace_floats;
    for (int64_t first, last_end = -1, last_count = 0; (first = job->next_piece) < job->pieces;) {
        const int64_t left = job->pieces - first;
        int64_t count = most(parts_of(left, 2 * job->workers - 1), job->least_pieces);
        if (first == last_end) count = most(count, least(2 * last_count, left / 2));
        count = least(count, left);
        if (!atomic_compare_exchange_weak(&job->next_piece, &first, first + count)) continue;
        compute_pieces(job, workspace, first, first + count);
        last_end = first + count, last_count = count;
    }
}

static void cut_into_pieces(Job *job) {
    const int64_t rows = job->linear.rows;
    int64_t bands = parts_of(rows, BAND_ROWS);
    /* Threads end together only if each has many pieces. */
    const int64_t wanted = job->workers > 1 ? PIECES_FOR_A_THREAD * job->workers : 1;
    bands = most(bands, least(rows / SHORT_BAND_ROWS, parts_of(wanted, job->strips)));
    /* With few strips, only more bands give every thread work. */
    if (bands * job->strips < job->workers) bands = parts_of(job->workers, job->strips);
    job->band_rows = least(rows, parts_of(parts_of(rows, bands), TILE_ROWS) * TILE_ROWS);
    job->pieces = parts_of(rows, job->band_rows) * job->strips;
    const int64_t weights = job->band_rows * STRIP * job->linear.matrix.inputs;
    job->least_pieces =
        least(parts_of(job->pieces, job->workers), WEIGHTS_AT_A_TIME / (weights + 1));
    job->next_piece = 0;
}

size_t arena_linear_scratch(const arena_linear *linear, const arena_threads *threads) {
    Job job;
    return plan(&job, linear, threads, 0) + LINE;
}

void arena_linear_run(const arena_linear *linear, const arena_threads *threads, void *scratch) {
    const int64_t inputs = linear->matrix.inputs, outputs = linear->matrix.outputs;
    Job job;
    plan(&job, linear, threads, (uintptr_t)scratch);
    for (int64_t row = 0; outputs && row < linear->rows; row += ROWS_AT_A_TIME) {
        const int64_t rows = job.linear.rows = least(ROWS_AT_A_TIME, linear->rows - row);
        job.linear.x = linear->x + row * inputs;
        job.linear.y = linear->y + row * outputs;
        if (job.rounds || linear->rank) {
            job.preparers = tasks_for(threads, (double)(rows * inputs) / INPUTS_FOR_A_THREAD, rows);
            run_tasks(threads, prepare_rows, &job, job.preparers);
        }
        if (job.rounds && rows % TILE_ROWS && rows > 1) clear_spare_rows(&job.rounded, rows);
        cut_into_pieces(&job);
        run_tasks(threads, take_pieces, &job, job.workers);
    }
}
