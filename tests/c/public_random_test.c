/* Random use of tensor_arena.h: with each fallible call failing in turn, and from many threads. */
#include <pthread.h>
#include <time.h>

#include "check.h"

enum { SLOTS = 6, KINDS = 12, LARGEST = 270000, CLIENTS = 4 };

/* A client's IR is a few ids. Their kinds give their bytes. */
typedef struct {
    tarena_id ids[SLOTS];
    int kinds[SLOTS];
} Module;

typedef struct {
    tarena *arena;
    const char *path;
    pthread_mutex_t lock;
    Module modules[CLIENTS];
    bool expects_faults;
    time_t deadline;
} World;

typedef struct {
    World *world;
    Module *module;
    uint64_t random;
    DLManagedTensorVersioned *view;
    int viewed_kind;
} Client;

/* Each kind is a range of this, which the file has too. Odd offsets cannot be viewed in place. */
static char bytes[LARGEST + KINDS];

static size_t size_of(int kind) {
    return (size_t[]){400, 0, 120000, LARGEST}[kind / 3];
}

static size_t pick(Client *client, size_t count) {
    return next_random(&client->random) % count;
}

static bool succeeded(const World *world, tarena_status status) {
    bool is_fault = status == TARENA_NO_MEMORY || status == TARENA_IO_ERROR;
    CHECK(!status || status == TARENA_OVER_BUDGET || (is_fault && world->expects_faults));
    CHECK(!status || *tarena_last_error());
    return !status;
}

static int fill_kind(void *kind, const DLTensor *out) {
    memcpy(out->data, bytes + *(int *)kind, size_of(*(int *)kind));
    return 0;
}

static tarena_status make(Client *client, int kind, tarena_id *id) {
    const DLDataType shorts = {kDLInt, 16, 1};
    tarena *arena = client->world->arena;
    int64_t shape[] = {(int64_t)size_of(kind) / 4, 2};
    switch (pick(client, 4)) {
    case 0: return tarena_build(arena, shorts, 2, shape, fill_kind, &kind, id);
    case 1:
        return tarena_map_file(arena, shorts, 2, shape, client->world->path, (uint64_t)kind, id);
    default:
        return tarena_put(arena, &(DLTensor){bytes + kind, {kDLCPU, 0}, 2, shorts, shape, NULL, 0},
                          id);
    }
}

/* As the header prescribes: make it in a checkpoint, put it where tracers find it, commit. */
static void speculate(Client *client) {
    World *world = client->world;
    tarena_mark mark;
    if (!succeeded(world, tarena_checkpoint(world->arena, &mark))) return;
    int kind = (int)pick(client, KINDS);
    size_t slot = pick(client, SLOTS), before = stats_of(world->arena).live_tensors;
    tarena_id id;
    bool keeps = succeeded(world, make(client, kind, &id)) && pick(client, 4);
    if (!id && world->expects_faults) CHECK(stats_of(world->arena).live_tensors == before);
    if (keeps) {
        pthread_mutex_lock(&world->lock);
        client->module->ids[slot] = id;
        client->module->kinds[slot] = kind;
        pthread_mutex_unlock(&world->lock);
    }
    CHECK((keeps ? tarena_commit : tarena_rollback)(world->arena, mark) == TARENA_OK);
}

static void end_view(Client *client) {
    if (!client->view) return;
    DLTensor seen = client->view->dl_tensor;
    size_t size = size_of(client->viewed_kind);
    CHECK(seen.shape[0] == (int64_t)size / 4 && seen.shape[1] == 2);
    CHECK(memcmp(seen.data, bytes + client->viewed_kind, size) == 0);
    client->view->deleter(client->view);
    client->view = NULL;
}

static void view(Client *client, size_t slot) {
    tarena_id id = client->module->ids[slot];
    end_view(client);
    client->viewed_kind = client->module->kinds[slot];
    if (id) succeeded(client->world, tarena_view(client->world->arena, id, &client->view));
}

static int trace(void *user, tarena_roots *roots) {
    World *world = user;
    pthread_mutex_lock(&world->lock);
    for (int i = 0; i < CLIENTS * SLOTS; i++)
        tarena_keep(roots, world->modules[i / SLOTS].ids[i % SLOTS]);
    pthread_mutex_unlock(&world->lock);
    return 0;
}

static void take_step(Client *client) {
    size_t choice = pick(client, 10);
    if (choice < 6)
        speculate(client);
    else if (choice < 9)
        view(client, pick(client, SLOTS));
    else
        succeeded(client->world, tarena_gc_traced(client->world->arena, trace, client->world));
}

static World new_world(const char *folder) {
    fill_pattern(bytes, sizeof bytes, 5);
    return (World){.path = pattern_file(folder, "kinds", 5, sizeof bytes),
                   .lock = PTHREAD_MUTEX_INITIALIZER};
}

/* Returns whether the fault was reached. */
static bool run_with_fault(World world, const char *folder, long fault) {
    Client client = {&world, world.modules, .random = 3};
    world.expects_faults = true;
    fail_after(fault);
    world.arena = tarena_open(&(tarena_options){sizeof(tarena_options), 9 << 16, folder});
    bool reached = false, has_spilled = false;
    for (int step = 0; world.arena && step < 70 && !reached; step++) {
        take_step(&client);
        has_spilled |= stats_of(world.arena).spilled_bytes > 0;
        long pending = fail_after(0);
        fail_after(pending);
        reached = !pending;
    }
    reached = fail_after(0) == 0;
    if (!world.arena) return reached;

    world.expects_faults = false;
    verify_arena(world.arena);
    for (size_t slot = 0; slot < SLOTS; slot++) view(&client, slot);
    CHECK(reached || has_spilled);
    close_arena(world.arena);
    end_view(&client);
    return reached;
}

void test_public_faults(const char *folder) {
    World world = new_world(folder);
    int descriptors = open_descriptors();
    long fault = 1;
    for (; run_with_fault(world, folder, fault); fault++) CHECK(open_descriptors() == descriptors);
    printf("%ld calls failed in turn under the public API\n", fault - 1);
    CHECK(fault > 100);
}

static void *run_among_others(void *argument) {
    Client *client = argument;
    while (time(NULL) < client->world->deadline) take_step(client);
    for (int step = 0; step < 500; step++) take_step(client);
    /* The thread's exit has a checkpoint to commit. */
    CHECK(tarena_checkpoint(client->world->arena, &(tarena_mark){0}) == TARENA_OK);
    return NULL;
}

static void *end_view_of(void *client) {
    end_view(client);
    return NULL;
}

void test_public_threads(const char *folder, int seconds) {
    World world = new_world(folder);
    world.arena = open_arena(2 << 20, folder);
    world.deadline = time(NULL) + seconds;
    Client clients[CLIENTS];
    pthread_t threads[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = (Client){&world, &world.modules[i], .random = (uint64_t)i};
        CHECK(pthread_create(&threads[i], NULL, run_among_others, &clients[i]) == 0);
    }
    for (int i = 0; i < CLIENTS; i++) {
        verify_arena(world.arena);
        pthread_join(threads[i], NULL);
    }
    /* The deleters race with the close. */
    for (int i = 0; i < CLIENTS; i++)
        CHECK(pthread_create(&threads[i], NULL, end_view_of, &clients[i]) == 0);
    tarena_close(world.arena);
    for (int i = 0; i < CLIENTS; i++) pthread_join(threads[i], NULL);
}
