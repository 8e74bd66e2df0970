#ifndef FOLD_H
#define FOLD_H

#include <anyccl_backend.h>

/* Runs a fold at once. The thread must be in the default floating-point mode. */
void run_fold(const anycclBackendFold_t *fold);

#endif
