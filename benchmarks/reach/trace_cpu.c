// Linked into a libggml-cpu built with -fsanitize-coverage=trace-pc. It marks each basic block that runs, by
// its offset in the library, in the file that REACH_TRACE names.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MARKS (1 << 21)
#define PLAIN __attribute__((no_sanitize_coverage, visibility("hidden")))

extern char __ehdr_start __attribute__((visibility("hidden")));
static char unseen[MARKS], *marks = unseen;

PLAIN __attribute__((constructor)) void open_marks(void) {
    const char *path = getenv("REACH_TRACE");
    if (path) marks = mmap(NULL, MARKS, PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
}

PLAIN void __sanitizer_cov_trace_pc(void) {
    marks[((char *)__builtin_return_address(0) - &__ehdr_start) / 4 % MARKS] = 1;
}
