// Linked into a libggml-cpu built with -fsanitize-coverage=trace-pc. It marks each basic block that runs, by
// its offset in the library, in the file that REACH_TRACE names.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MARKS (1 << 21)

extern char __ehdr_start __attribute__((visibility("hidden")));
static char unseen[MARKS], *marks = unseen;

__attribute__((no_sanitize_coverage, constructor)) static void open_marks(void) {
    const char *path = getenv("REACH_TRACE");
    if (path) marks = mmap(NULL, MARKS, PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
}

__attribute__((no_sanitize_coverage, visibility("hidden"))) void __sanitizer_cov_trace_pc(void) {
    size_t block = (size_t)((char *)__builtin_return_address(0) - &__ehdr_start) / 4;
    if (block < MARKS) marks[block] = 1;  // after a tail call, the address may be another library's
}
