/* Mappings of files that keep their bytes, whoever writes to the file. */
#include "os/backend.h"
