/* All of libtensor_arena as one translation unit: `cc -Icsrc -c csrc/library.c` is a whole build.
 *
 * That lets every internal function be static, so even the static library defines only names that
 * start with `tarena_`. A file calls only those above it, and a test checks that. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif
#ifndef INTERNAL
#define INTERNAL static __attribute__((unused))
#endif

#ifndef __LP64__
#error "libtensor_arena needs a 64-bit POSIX system"
#endif

/* clang-format off */
#include "os/linux.c"
#include "os/posix.c"
#include "os/pages.c"
#include "os/files.c"
#include "os/threads.c"
#include "os/watches.c"
#include "os/mappings.c"

#include "kernels/avx2.c"
#include "kernels/neon.c"
#include "kernels/cpu.c"
#include "kernels/hash.c"
#include "kernels/loops.c"
#include "kernels/copy.c"
#include "kernels/read.c"

#include "heap/vector.c"
#include "heap/slab.c"
#include "heap/spill.c"
#include "heap/spill_io.c"
#include "heap/index.c"
#include "heap/table.c"
#include "heap/storage.c"
#include "heap/pin.c"
#include "heap/compact.c"
#include "heap/evict.c"
#include "heap/draft.c"
#include "heap/fetch.c"
#include "heap/hold.c"
#include "heap/blob.c"
#include "heap/sweep.c"
#include "heap/checkpoint.c"
#include "heap/process.c"
#include "heap/heap.c"
#include "heap/verify.c"

#include "api/errors.c"
#include "api/records.c"
#include "api/shapes.c"
#include "api/layouts.c"
#include "api/mapped.c"
#include "api/lifetime.c"
#include "api/tensors.c"
#include "api/views.c"
#include "api/arenas.c"
