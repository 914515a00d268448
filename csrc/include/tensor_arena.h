/* libtensor_arena: a memory manager for the large constants of tensor compilers. C11 and C++17.
 *
 * An arena stores immutable tensors, each equal one once, and names them by ids. Your IR keeps the
 * ids. A tensor lives until a gc does not reach it, a rollback undoes it, or its arena closes: an
 * id alone keeps nothing alive. Tensors go in and come out as DLPack.
 *
 *     tarena *arena = tarena_open(NULL);
 *     tarena_id id;
 *     DLManagedTensorVersioned *view;
 *     if (tarena_put(arena, &tensor, &id) || tarena_view(arena, id, &view))
 *         return report(tarena_last_error());
 *     use(view->dl_tensor.data);
 *     view->deleter(view);
 *     tarena_gc(arena, roots, root_count);
 *     tarena_close(arena);
 *
 * THE RULES
 *
 * 1. Ids are never reused in a process. A freed or foreign one gives TARENA_STALE, never other
 *    bytes.
 * 2. A view keeps the bytes, not the id. It reads right after gc, compaction, rollback and close.
 * 3. Rollback restores. Older tensors are untouched, even those that a put returned again.
 * 4. A failed call creates and frees no tensor, and leaves the arena usable. It sets its output to
 *    0 or NULL. No call aborts, prints, or needs another to follow it in order not to leak: only
 *    an arena and a view have to be given back.
 * 5. Callbacks run outside the arena's lock, so they may make any call but tarena_close. They must
 *    return: no exception or longjmp may pass through the library.
 * 6. The library keeps no pointer that you pass, once the call has returned.
 *
 * THREADS
 *
 * Any thread may make any call at any time, except that no call may overlap or follow tarena_close
 * of the same arena. A view's deleter may. A stack of 32 KiB is enough. A call that stores 8 MiB or
 * more may start a second thread, which ends before it returns.
 *
 * A thread *holds* each tensor whose id a call gives it. Checkpoints belong to the thread that
 * opened them, and its exit commits them. Rollback drops only this thread's holds, and frees the
 * tensors that are left with none. A gc spares the holds in other threads' open checkpoints. So
 * where other threads collect, make a tensor inside a checkpoint, put its id where their tracers
 * find it, and then commit.
 *
 * CAVEATS
 *
 * - Never write through a view. Equal tensors share their bytes.
 * - A view of a mapped tensor keeps its bytes, whatever happens to the file. For that the file is
 *   leased while it has views, and a thread moves them onto a copy before a writer gets in.
 * - Linux usually grants memory that it does not have, and kills the process later. Only a budget
 *   turns that into an error.
 * - After fork, parent and child each have an arena of their own, with the same tensors. The
 *   checkpoints of threads that the child lacks are committed there.
 * - No call is safe in a signal handler, or with thread cancellation enabled.
 * - If you have a dlpack.h that is not on the include path as "dlpack.h" or "dlpack/dlpack.h",
 *   include it before this file. Any version from 0.6 on will do. */
#ifndef TENSOR_ARENA_H
#define TENSOR_ARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tensor_arena_dlpack.h"

/* Later versions only add: calls, statuses, and fields at the end of the structs with a `size`. */
#define TARENA_VERSION_MAJOR 0
#define TARENA_VERSION_MINOR 3
#define TARENA_VERSION_PATCH 0
#define TARENA_VERSION                                                                             \
    (TARENA_VERSION_MAJOR * 10000 + TARENA_VERSION_MINOR * 100 + TARENA_VERSION_PATCH)

#define TARENA_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The TARENA_VERSION of the library that is running, which may be newer than this header. */
TARENA_API int tarena_version(void);

/* ---- Errors ---- */

typedef enum tarena_status {
    TARENA_OK = 0,
    TARENA_STALE = 1,         /* no live tensor of this arena has the id */
    TARENA_INVALID = 2,       /* an argument is NULL, malformed, or too large to count */
    TARENA_NO_MEMORY = 3,     /* the operating system refused memory */
    TARENA_OVER_BUDGET = 4,   /* the bytes do not fit, and nothing more can be spilled */
    TARENA_NO_CHECKPOINT = 5, /* the mark is closed, or of another thread or arena */
    TARENA_IO_ERROR = 6,      /* a system call failed on a file, or the spill file lost data */
    TARENA_BAD_FILE = 7,      /* a file to map is too short, is no regular file, or has changed */
    TARENA_CANCELLED = 8      /* your callback did not return 0 */
} tarena_status;

/* Why this thread's last failed call failed, in a sentence; "" if none has. It is never NULL, and
 * is good until this thread's next call fails. */
TARENA_API const char *tarena_last_error(void);

/* ---- Arenas ---- */

typedef struct tarena tarena;

/* Start from TARENA_OPTIONS_INIT. Every field's default is 0, also in later versions. */
typedef struct tarena_options {
    size_t size; /* sizeof(tarena_options) */
    /* The most bytes that stored tensors may keep resident, in whole pages, or 0 for no limit. At
     * the limit the arena compacts, then spills. Mapped files, and about 150 bytes of bookkeeping
     * for each tensor, are not counted. */
    size_t budget;
    /* A folder for the file that takes cold tensors that have no view. The file has no name, so it
     * vanishes even if the process is killed. With NULL, the limit gives TARENA_OVER_BUDGET. */
    const char *spill_dir;
} tarena_options;

#define TARENA_OPTIONS_INIT {sizeof(tarena_options), 0, NULL}

/* A new arena. NULL `options` gives the defaults. On failure it returns NULL, and
 * tarena_last_error says why. */
TARENA_API tarena *tarena_open(const tarena_options *options);

/* Frees the arena, its tensors and all threads' checkpoints. Views stay readable, and their bytes
 * go with the last of them. NULL is ignored. */
TARENA_API void tarena_close(tarena *arena);

/* Start from TARENA_STATS_INIT. */
typedef struct tarena_stats {
    size_t size;                /* sizeof(tarena_stats) */
    size_t live_tensors;        /* stored and mapped */
    size_t live_bytes;          /* of the stored ones, in memory or spilled */
    size_t resident_bytes;      /* what counts against the budget */
    size_t peak_resident_bytes; /* since the arena was opened */
    size_t pinned_bytes;        /* kept in memory by views, and by calls under way */
    size_t spilled_bytes;       /* only in the spill file */
} tarena_stats;

#define TARENA_STATS_INIT {sizeof(tarena_stats), 0, 0, 0, 0, 0, 0}

/* Fills the fields that `stats->size` covers, and lowers it if the library knows fewer. */
TARENA_API tarena_status tarena_get_stats(tarena *arena, tarena_stats *stats);

/* ---- Tensors ----
 *
 * A tensor has up to 64 axes and any dtype: the arena looks only at `bits` and `lanes`. Items that
 * are no whole number of bytes are packed, and cannot be put with strides. */

typedef uint64_t tarena_id; /* never 0 */

/* Stores a copy of a tensor in CPU memory, which may have any strides. If a stored tensor has the
 * same dtype, shape and bytes, it gives that one's id instead. Spills to make room. Takes about as
 * long as a memcpy, and large tensors are copied outside the lock. */
TARENA_API tarena_status tarena_put(tarena *arena, const DLTensor *tensor, tarena_id *id);

/* Writes a tensor's items to `out->data`, in row-major order. They start as zeros. `out` and its
 * pointers are good only during the call. Returns 0, or anything else to give up. */
typedef int (*tarena_filler)(void *user, const DLTensor *out);

/* Like tarena_put, but `fill` computes the tensor in its final place, which saves the copy. */
TARENA_API tarena_status tarena_build(tarena *arena, DLDataType dtype, int32_t ndim,
                                      const int64_t *shape, tarena_filler fill, void *user,
                                      tarena_id *id);

/* A tensor whose bytes lie in a file, row-major from `offset`. Nothing is read now, so it is not
 * uniqued. All tensors of a file share one descriptor, which closes with the last of them and their
 * views. The file may be renamed or deleted, but once its size or modification time changes,
 * tarena_view gives TARENA_BAD_FILE. */
TARENA_API tarena_status tarena_map_file(tarena *arena, DLDataType dtype, int32_t ndim,
                                         const int64_t *shape, const char *path, uint64_t offset,
                                         tarena_id *id);

/* A read-only, row-major view of a tensor, with `strides` filled in and a `byte_offset` of 0. It
 * and all that it points at are good until you call `(*view)->deleter(*view)`, once, from any
 * thread. Until then its bytes are pinned: they neither move nor spill.
 *
 * A stored tensor is aligned to 64 bytes, and is not copied unless it has to come back from the
 * spill file. A mapped one is aligned for its dtype, and is not copied unless its offset is not, or
 * its file cannot be leased: it is another user's, open for writing, or not on a local Linux file
 * system. Then each view is a copy. That of an aligned tensor of 256 KiB or more goes to a nameless
 * file, and any other counts against the budget. */
TARENA_API tarena_status tarena_view(tarena *arena, tarena_id id, DLManagedTensorVersioned **view);

/* Whether the id names a live tensor of this arena; false for a NULL arena. It touches no bytes and
 * holds nothing. After a gc or a rollback, it tells a cache of views which ones to delete. */
TARENA_API bool tarena_is_live(tarena *arena, tarena_id id);

/* ---- Collecting ---- */

/* Frees every tensor that is not among the roots. Then it compacts what is left, and gives the
 * free pages back to the operating system. Stale, foreign and 0 ids are ignored, and `roots` may
 * be NULL if `count` is 0. Needs no memory, and takes time in proportion to the live tensors.
 *
 * While this thread has a checkpoint open, it frees only among the tensors that a rollback to the
 * innermost one would, in time in proportion to those. So library code, which cannot know its
 * caller's roots, can collect its own garbage. */
TARENA_API tarena_status tarena_gc(tarena *arena, const tarena_id *roots, size_t count);

typedef struct tarena_roots tarena_roots;

/* Walks your IR and calls tarena_keep on each id. `roots` is good only during the call, and for one
 * thread at a time. Returns 0, or anything else to give up, and then nothing is freed. */
typedef int (*tarena_tracer)(void *user, tarena_roots *roots);

/* Like tarena_gc, with the roots that `trace` finds. It also spares whatever any thread came to
 * hold, or committed, while `trace` ran. */
TARENA_API tarena_status tarena_gc_traced(tarena *arena, tarena_tracer trace, void *user);

/* Adds a root. You need not check the result: if it fails, the gc does too, and frees nothing. */
TARENA_API tarena_status tarena_keep(tarena_roots *roots, tarena_id id);

/* ---- Speculating ----
 *
 * Checkpoints nest to any depth. Commit and rollback close a checkpoint and all that this thread
 * opened after it. Neither needs memory, so on an open mark neither fails. */

typedef uint64_t tarena_mark; /* never 0 */

TARENA_API tarena_status tarena_checkpoint(tarena *arena, tarena_mark *mark);

/* Keeps the tensors made since the checkpoint. An enclosing one can still roll them back. */
TARENA_API tarena_status tarena_commit(tarena *arena, tarena_mark mark);

/* Frees the tensors that this thread made since the checkpoint, in time in proportion to their
 * number. Edits to your IR are not undone: speculate on a clone. */
TARENA_API tarena_status tarena_rollback(tarena *arena, tarena_mark mark);

#ifdef __cplusplus
}
#endif

#endif
