/* Files that tensors are mapped from: one descriptor each, and one mapping while there are views.
 */
#include <stdlib.h>
#include <string.h>

#include "api/public.h"

/* Gives back what the file's tensors and views no longer need. */
static void settle_file(MappedFile *file) {
    if (file->views) return;
    os_leave_lease(file->mapping.tenant);
    if (file->mapping.start) os_unmap(file->mapping.start, (size_t)file->version.size);
    file->mapping = (OsFileMapping){0};
    if (file->tensors) return;
    if (file->watch) os_unwatch(file->watch);
    if (file->fd >= 0) os_close(file->fd);
    free(file);
}

static tarena_status open_with_range(MappedFile *file, uint64_t offset, size_t size) {
    int status = file->fd = os_open_to_read(file->path);
    if (status >= 0) status = os_file_version(file->fd, &file->version);
    if (status == ARENA_UNMAPPABLE)
        return fail(TARENA_BAD_FILE,
                    "'%.256s' is a folder, a pipe or a device: only regular files can be mapped",
                    file->path);
    if (status) return fail_on_file(file->path, status);
    if (!(file->watch = os_watch(file->fd, file->path))) return fail_for_memory();
    uint64_t file_size = (uint64_t)file->version.size;
    if (offset <= file_size && size <= file_size - offset) return TARENA_OK;
    return fail(TARENA_BAD_FILE,
                "the tensor needs %zu bytes at offset %llu of '%.256s', which has only %llu. The "
                "file may be truncated.",
                size, (unsigned long long)offset, file->path, (unsigned long long)file_size);
}

tarena_status mapped_open(const char *path, uint64_t offset, size_t size, MappedFile **file) {
    if (!(*file = calloc(1, sizeof **file + strlen(path) + 1))) return fail_for_memory();
    strcpy((*file)->path, path);
    tarena_status status = open_with_range(*file, offset, size);
    if (status) settle_file(*file);
    return status;
}

static bool is_same_version(const OsFileVersion *a, const OsFileVersion *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* The arena's entry for this version of the file, which is `opened` if it had none. */
static MappedFile *list_file(tarena *arena, MappedFile *opened) {
    for (MappedFile *file = arena->files; file; file = file->next)
        if (is_same_version(&file->version, &opened->version) && !os_has_changed(file->watch))
            return file;
    opened->next = arena->files;
    return arena->files = opened;
}

MappedTensor *mapped_new(tarena *arena, MappedFile *opened, const TensorType *type,
                         int64_t offset) {
    MappedTensor *tensor = record_new(sizeof *tensor);
    Layout *layout = tensor ? layout_acquire(&arena->layouts, type) : NULL;
    if (layout) {
        *tensor = (MappedTensor){list_file(arena, opened), layout, offset, type->size};
        tensor->file->tensors++;
    } else if (tensor) {
        record_free(tensor, sizeof *tensor);
    }
    settle_file(opened);
    return layout ? tensor : NULL;
}

void mapped_delete(tarena *arena, MappedTensor *tensor) {
    MappedFile *file = tensor->file, **link = &arena->files;
    if (--file->tensors == 0) {
        while (*link != file) link = &(*link)->next;
        *link = file->next;
    }
    settle_file(file);
    layout_release(&arena->layouts, tensor->layout);
    record_free(tensor, sizeof *tensor);
}

/* Takes the status of what was just done with the file. A change to the file goes before it. */
static tarena_status check_file(const MappedFile *file, int status) {
    int changed = os_has_changed(file->watch);
    if (changed < 0) return fail_on_file(file->path, changed);
    if (changed || status == ARENA_SHORT_FILE) {
        OsFileVersion now = file->version;
        bool is_shorter = !os_file_version(file->fd, &now) && now.size < file->version.size;
        return fail(TARENA_BAD_FILE,
                    "'%.256s' was %s after it was mapped. Map it again. To replace a mapped file "
                    "safely, rename a new one over it.",
                    file->path, is_shorter ? "cut short" : "rewritten");
    }
    return status ? fail_on_file(file->path, status) : TARENA_OK;
}

static bool is_aligned(MappedTensor tensor) {
    /* The largest power of two that divides the item's size, up to that of any scalar. */
    size_t item = item_bits(tensor.layout->dtype) % 8 ? 1 : item_bits(tensor.layout->dtype) / 8;
    size_t alignment = (item | 16) & -(item | 16);
    return (size_t)tensor.offset % alignment == 0;
}

static tarena_status read_copy(arena_heap *heap, MappedTensor tensor, arena_view *copy) {
    tarena_status status = status_of(heap, draft_new(heap, tensor.size, false, copy), tensor.size);
    if (status) return status;
    heap_unlock(heap);
    draft_prepare(copy, tensor.size, ARENA_TO_FILL);
    status =
        check_file(tensor.file, os_read(tensor.file->fd, tensor.offset, copy->bytes, tensor.size));
    heap_lock(heap);
    return status;
}

tarena_status mapped_view_begin(arena_heap *heap, MappedTensor tensor, arena_view *copy,
                                char **bytes) {
    MappedFile *file = tensor.file;
    file->views++;
    bool can_map = tensor.size && is_aligned(tensor);
    int mapped = can_map ? 0 : ARENA_UNMAPPABLE;
    if (can_map && !file->mapping.start)
        mapped = os_map_file(file->fd, 0, (size_t)file->version.size, 0, heap->spill.directory,
                             &file->mapping);
    if (mapped == ARENA_UNMAPPABLE && can_map && tensor.size >= ARENA_LARGE)
        mapped =
            draft_of_file(heap, file->fd, tensor.offset, tensor.size, ARENA_MAP_MAY_COPY, copy);
    if (mapped == ARENA_UNMAPPABLE) {
        tarena_status status = read_copy(heap, tensor, copy);
        *bytes = copy->bytes;
        return status;
    }
    if (!mapped) *bytes = copy->heap ? copy->bytes : file->mapping.start + tensor.offset;
    return check_file(file, mapped);
}

void mapped_view_end(MappedTensor tensor) {
    MappedFile *file = tensor.file;
    /* Other views keep the mapping, and with it every page that was ever read. */
    if (--file->views && file->mapping.start && tensor.size)
        os_rest_file_pages(file->mapping.start + tensor.offset, tensor.size);
    settle_file(file);
}
