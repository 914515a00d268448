/* What Python calls. It is internal, and changes with the package: C programs use tensor_arena.h.
 * The heap owns the bytes, and Python knows what they mean.
 *
 * Every function may be called from any thread. A negative result means that no blob was created
 * or freed. cffi reads this file as it is, less the preprocessor lines. */
#pragma once

#include "base.h"

/* ---- Heaps ---- */

/* `budget` is SIZE_MAX for none, and `spill_dir` may be NULL. NULL if memory ran out. */
arena_heap *arena_new(size_t budget, const char *spill_dir);
/* Frees every blob. Views stay readable. */
void arena_close(arena_heap *heap);
/* Closes the heap and gives up the pointer. The heap goes with its last view and thread. */
void arena_delete(arena_heap *heap);
arena_stats arena_get_stats(arena_heap *heap);
/* About how many more bytes fit in the budget, once holes are closed and blobs spilled. */
size_t arena_room(arena_heap *heap);
/* Walks the whole heap. Returns NULL, or the first broken invariant. */
const char *arena_verify(arena_heap *heap);
/* The back end that this was built with. */
const char *arena_os_name(void);

/* ---- Views ---- */

int arena_view_blob(arena_heap *heap, arena_id id, arena_view *view);
/* A draft: writable bytes that belong to the view alone, unless `arena_publish` makes them a blob.
 */
int arena_draft(arena_heap *heap, size_t size, arena_purpose purpose, arena_view *view);
/* A draft over a range of a file, which cannot be published. See `arena_map_option`. */
int arena_draft_file(arena_heap *heap, int fd, int64_t offset, size_t size, int options,
                     arena_view *view);
/* Takes part of a read-only draft out of resident memory, until it is read again. */
void arena_rest_file_pages(char *start, size_t size);
/* A loan keeps the address but not the bytes: once they go, reading it faults. */
int arena_lend(arena_heap *heap, arena_id id, arena_view *loan);
/* Lends a draft, which may move to pages of its own first. */
int arena_lend_draft(arena_view *draft, arena_view *loan);
/* Releasing a view again, or an unused one, does nothing. */
void arena_release(arena_view *view);

/* ---- Blobs ----
 * `thread` comes to hold the blob; NULL stands for one with no checkpoint open.
 * `layout` is the caller's number for a dtype and shape: only equal layouts are uniqued. */

/* Copies and uniques under the heap's lock, so large blobs do better through a draft.
 * It makes no room: if the bytes are new and past the budget, it returns 0. */
arena_id arena_put(arena_heap *heap, arena_thread *thread, uint64_t layout, const void *bytes,
                   size_t size);
/* A blob with these bytes, or 0. Compares outside the lock, and may miss one after a collision. */
arena_id arena_find(arena_heap *heap, uint64_t layout, uint64_t hash, const void *bytes,
                    size_t size);
/* Makes a draft a blob, or gives the equal one. `twin` is what `arena_find` said, or 0. */
arena_id arena_publish(arena_view *draft, arena_thread *thread, uint64_t layout, uint64_t hash,
                       arena_id twin);
/* A blob whose bytes are elsewhere, or are computed from `operands`, which it keeps alive. */
arena_id arena_declare(arena_heap *heap, arena_thread *thread, const arena_id *operands, int count);
int arena_hold(arena_heap *heap, arena_thread *thread, arena_id id);

/* ---- Lifetime ---- */

/* One thread's checkpoints, which only that thread may use. Deleting it commits them. */
arena_thread *arena_thread_new(arena_heap *heap);
void arena_thread_delete(arena_thread *thread);
/* The caller numbers them, upwards, so it can close one even if it never saw this call return. */
int arena_checkpoint(arena_thread *thread, int64_t checkpoint);
int arena_commit(arena_thread *thread, int64_t checkpoint);
int arena_rollback(arena_thread *thread, int64_t checkpoint);

/* Call before marking. The sweep spares what is held from then on, which marking may have missed.
 */
uint64_t arena_begin_marking(arena_heap *heap);
int arena_sweep(arena_heap *heap, arena_thread *thread, uint64_t began, const arena_id *marked,
                size_t count, arena_collection *result);
/* Frees a blob as soon as no other blob has it as an operand, whoever holds it. */
void arena_abandon(arena_heap *heap, arena_id id);

/* Lists freed blobs that share a fate. They take memory, and are listed, until `arena_forget`. */
size_t arena_freed(arena_heap *heap, arena_id *ids, size_t capacity, arena_fate *fate);
/* Takes the list up to and including this blob, unless that was done already. */
void arena_forget(arena_heap *heap, arena_id last);

/* ---- Files ---- */

/* The descriptor has to stay open until `arena_unwatch`. NULL if memory ran out. */
arena_watch *arena_watch_file(int fd, const char *path);
/* 1 if the file was written since the watch began, even with its size and date kept. */
int arena_has_changed(arena_watch *watch);
void arena_unwatch(arena_watch *watch);

/* ---- Kernels ---- */

void arena_read_memory(const char *from, char *to, const arena_selection *selection);
int arena_read_file(int fd, int64_t offset, char *to, const arena_selection *selection);
/* A blob that is spilled stays so. */
int arena_read_blob(arena_heap *heap, arena_id id, int64_t offset, char *to,
                    const arena_selection *selection);

/* Hashes `from`, and copies it in the same pass unless `to` is NULL. */
uint64_t arena_hash(void *to, const void *from, size_t size);

/* Rounds to nearest even. False, with nothing written, if these kernels have no such cast. */
bool arena_cast(arena_conversion conversion, void *to, const void *from, size_t count);

/* The kernel sets that this CPU can run, the default first; NULL past the last. */
const char *arena_kernels_name(int index);
void arena_use_kernels(int index);
