/* What the entry points of tensor_arena.h share.
 *
 * The heap knows bytes, so this layer keeps what they mean. The `layout` of a stored blob points at
 * its Layout, and that of a declared blob at its MappedTensor. The heap's lock guards these too. */
#pragma once

#include "heap/heap.h"
#include "include/tensor_arena.h"

/* A dtype and a shape, shared by all tensors that have them. A blob's size gives one length away,
 * so the longest is left out, and most tensors share a few layouts. */
typedef struct Layout {
    struct Layout *next; /* in its bucket */
    size_t users;
    uint64_t hash;
    DLDataType dtype;
    int32_t ndim;
    int64_t shape[]; /* -1 where a length is left out */
} Layout;

typedef struct {
    Layout **buckets;
    size_t count, capacity;
} Layouts;

/* One version of an open file. It is listed while it has tensors, and lasts while it has views. */
typedef struct MappedFile {
    struct MappedFile *next;
    int fd;
    OsFileVersion version;
    size_t tensors, views;
    arena_watch *watch;
    OsFileMapping mapping; /* of the whole file, or with no start */
    char path[];
} MappedFile;

typedef struct {
    MappedFile *file;
    Layout *layout;
    int64_t offset;
    size_t size;
} MappedTensor;

struct tarena {
    arena_heap *heap;
    Layouts layouts;
    MappedFile *files;
};

/* ---- errors.c: each sets the thread's message, and returns the status ---- */
INTERNAL __attribute__((format(printf, 2, 3))) tarena_status fail(tarena_status status,
                                                                  const char *format, ...);
INTERNAL tarena_status fail_on_null(const char *function, const char *argument);
INTERNAL tarena_status fail_for_memory(void);
INTERNAL tarena_status fail_on_file(const char *path, int status);
/* From the result of a step that needed room for `size` bytes, if it is negative. Needs the lock.
 */
INTERNAL tarena_status status_of(const arena_heap *heap, int64_t result, size_t size);

#define REFUSE_NULL(argument)                                                                      \
    if (!(argument)) return fail_on_null(__func__, #argument)

/* ---- records.c: malloc and free, but the pages go back ---- */
INTERNAL void *record_new(size_t size);
INTERNAL void record_free(void *record, size_t size);

/* ---- shapes.c: these need no arena ---- */

/* A dtype and a shape that were checked. */
typedef struct {
    DLDataType dtype;
    int32_t ndim;
    const int64_t *shape;
    size_t size;
} TensorType;

static inline size_t item_bits(DLDataType dtype) {
    return (size_t)dtype.bits * dtype.lanes;
}

INTERNAL tarena_status check_type(DLDataType dtype, int32_t ndim, const int64_t *shape,
                                  TensorType *type);
/* Checks a tensor to put. Gives the loops that copy it, or a rank of 0 if its bytes are one run. */
INTERNAL tarena_status check_source(const DLTensor *tensor, TensorType *type, arena_axis *axes,
                                    int *rank);
/* A row-major tensor with no data yet. `extents` takes its shape and then its strides. */
INTERNAL DLTensor describe(const Layout *layout, size_t size, int64_t *extents);

/* ---- layouts.c ---- */
/* NULL if memory ran out. */
INTERNAL Layout *layout_acquire(Layouts *layouts, const TensorType *type);
INTERNAL void layout_release(Layouts *layouts, Layout *layout);

/* ---- mapped.c ---- */
/* Opens a file that must have these bytes. It needs no lock, and the result goes to `mapped_new`.
 */
INTERNAL tarena_status mapped_open(const char *path, uint64_t offset, size_t size,
                                   MappedFile **file);
/* Takes over `opened`, even if it fails. NULL if memory ran out. */
INTERNAL MappedTensor *mapped_new(tarena *arena, MappedFile *opened, const TensorType *type,
                                  int64_t offset);
INTERNAL void mapped_delete(tarena *arena, MappedTensor *tensor);
/* Gives the tensor's bytes: in the file's mapping, or else in `copy`. It may drop the lock.
 * `mapped_view_end` has to follow even if it fails. */
INTERNAL tarena_status mapped_view_begin(arena_heap *heap, MappedTensor tensor, arena_view *copy,
                                         char **bytes);
INTERNAL void mapped_view_end(MappedTensor tensor);

/* ---- lifetime.c ---- */
/* Empties the heap's queue of freed blobs. Every call that frees does so before it unlocks. */
INTERNAL void forget_freed(tarena *arena);
