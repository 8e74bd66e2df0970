/* The bare exchange, for a loop in Python to load. */
#include "timing.h"

double exchange(const char *path, int rank) {
    static Line *lines;
    if (lines == NULL) lines = map_lines(path);
    return time_exchange(lines, rank);
}
