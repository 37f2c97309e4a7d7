/* The seven CUDA runtime functions that Polygraphy calls, over host memory. */

#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, ALIGNMENT = 256 };

int cudaMalloc(void **pointer, size_t size) {
    *pointer = aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 1) * ALIGNMENT);
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

int cudaFree(void *pointer) {
    free(pointer);
    return SUCCESS;
}

int cudaMemcpy(void *target, const void *source, size_t size, int kind) {
    memmove(target, source, size);
    return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int kind, void *stream) {
    return cudaMemcpy(target, source, size, kind);
}

int cudaStreamCreate(void **stream) {
    return cudaMalloc(stream, 0);
}

int cudaStreamDestroy(void *stream) {
    return cudaFree(stream);
}

int cudaStreamSynchronize(void *stream) {
    return SUCCESS;
}
