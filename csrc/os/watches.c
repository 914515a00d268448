/* Telling whether an open file was written, whatever its dates say.
 *
 * A write moves the change time, but so do rename, chmod and unlink, which are harmless. inotify
 * tells them apart. It needs no thread: its events wait in a queue until the next check. */
#include "os/backend.h"
