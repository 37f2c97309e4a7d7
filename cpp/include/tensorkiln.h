/* tensorkiln's runtime: it loads an engine and runs it, on an NVIDIA GPU with only the driver, or on the CPU.
 *
 * A call that can fail returns a status, and tk_last_error() then says why and what to do. Text is UTF-8. Any number
 * of threads may share an engine; a context serves one thread at a time. Later releases only add to this interface.
 */

#ifndef TENSORKILN_H
#define TENSORKILN_H

#include <stddef.h>
#include <stdint.h>

#define TK_VERSION "0.1.0"

#if defined(_WIN32) && defined(TK_EXPORTING)
#define TK_API __declspec(dllexport)
#elif defined(_WIN32)
#define TK_API __declspec(dllimport)
#else
#define TK_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tk_status {
    TK_OK = 0,
    TK_ERROR_ENGINE = 1,  /* The file can't be read, is damaged, or is of a newer format. */
    TK_ERROR_DEVICE = 2,  /* The device is missing, is not one that the engine was built for, or failed. */
    TK_ERROR_MEMORY = 3,  /* The host or the device is out of memory. */
    TK_ERROR_INPUT = 4,   /* An argument is wrong, a tensor has no address, or an index in it is out of range. */
    TK_ERROR_SHAPE = 5,   /* The engine can't take these shapes. */
    TK_ERROR_PLUGIN = 6,  /* A plugin is missing, or failed. */
    TK_ERROR_BUILDER = 7, /* The Python process that builds engines is missing, or has ended. */
    TK_ERROR_INTERNAL = 8
} tk_status;

typedef struct tk_engine tk_engine;
typedef struct tk_context tk_context;

/* The library's own version, which may be later than TK_VERSION. */
TK_API const char* tk_version(void);

/* The message of this thread's last failure. It lasts until the thread's next one. */
TK_API const char* tk_last_error(void);

/* Engines */

typedef struct tk_numbers {
    int32_t count;
    const int64_t* values;
} tk_numbers;

/* An input or output. Tensors are dense and row-major. The pointers last as long as the engine. */
typedef struct tk_tensor {
    const char* name;
    const char* dtype; /* NumPy's name, such as "float32". */
    tk_numbers shape;  /* With -1 for a dynamic dimension. */
    int32_t element_bytes;
    int32_t is_input;
    int32_t holds_sizes; /* Its elements decide shapes, so its address is always the host's. */
} tk_tensor;

typedef struct tk_range {
    tk_numbers min, opt, max;
} tk_range;

/* `device` is "cpu", "cuda", "cuda:N", one of the engine's targets, or NULL for the best that fits. `threads` limits a
 * CPU engine; 0 means every core. An engine holds machine code, so load only those that you trust. The bytes are
 * copied. */
TK_API tk_status tk_engine_load(const char* path, const char* device, int32_t threads, tk_engine** engine);
TK_API tk_status tk_engine_load_bytes(const void* bytes, size_t size, const char* device, int32_t threads,
                                      tk_engine** engine);

/* It takes NULL too. The engine's contexts stay valid. */
TK_API void tk_engine_free(tk_engine* engine);

/* The target whose code runs, such as "sm_90" or "cpu:avx2". */
TK_API const char* tk_engine_target(const tk_engine* engine);

/* An entry of the model's metadata, such as "names", or NULL if there is none. It lasts as long as the engine. */
TK_API const char* tk_engine_metadata(const tk_engine* engine, const char* key);

/* Tensors are numbered from 0, inputs first. */
TK_API int32_t tk_engine_tensor_count(const tk_engine* engine);
TK_API tk_status tk_engine_tensor(const tk_engine* engine, int32_t index, tk_tensor* tensor);
TK_API tk_status tk_engine_find(const tk_engine* engine, const char* name, int32_t* index);

/* The shapes that an input may have in a profile and, if it holds sizes, its elements. Either result may be NULL. */
TK_API int32_t tk_engine_profile_count(const tk_engine* engine);
TK_API tk_status tk_engine_range(const tk_engine* engine, int32_t profile, int32_t input, tk_range* shapes,
                                 tk_range* elements);

/* Contexts */

TK_API tk_status tk_context_create(const tk_engine* engine, tk_context** context);
TK_API void tk_context_free(tk_context* context);

/* By default, and with -1, each run takes the profile that suits its shapes best. A change forgets the shapes. */
TK_API tk_status tk_context_set_profile(tk_context* context, int32_t profile);

/* Needed for an input with a dynamic dimension. */
TK_API tk_status tk_context_set_shape(tk_context* context, int32_t input, int32_t rank, const int64_t* shape);

/* Needed for every tensor that is not empty. It stays set between runs. An output may have an input's
 * address, and the run then updates that. */
TK_API tk_status tk_context_set_address(tk_context* context, int32_t index, const void* address);

/* A tensor's shape and the bytes to allocate for it, once the inputs' shapes are set. Either result may be NULL. A size
 * that depends on data is -1 until a run has found it, and the bytes are then enough for any run. So they are for an
 * output that grows with the state, whose shape is the last run's until an input's is set again. The shape lasts until
 * the next call with this context. */
TK_API tk_status tk_context_shape(tk_context* context, int32_t index, tk_numbers* shape, size_t* bytes);

/* Run once and wait. The addresses are the host's, whatever the device. */
TK_API tk_status tk_context_run(tk_context* context);

/* Start a run on a CUstream or cudaStream_t. The addresses are the device's. It neither waits nor, with addresses
 * aligned to 16 bytes, allocates, so it can be captured in a CUDA graph; unless sizes or branches depend on data.
 * Before using the context on another stream, wait. On the CPU it is the same as tk_context_run. */
TK_API tk_status tk_context_enqueue(tk_context* context, void* stream);

/* Wait for the stream of the last run. If its data failed a check, such as an index that is out of range, this returns
 * TK_ERROR_INPUT; without a wait, the first run that is started after it has ended does. */
TK_API tk_status tk_context_wait(tk_context* context);

/* For an engine that was built with state, which each context keeps from run to run and which is not among the tensors.
 * Wait for the last run, and start the state again: as zeros or, where it grows, empty. Its batch may then change. A
 * run that would pass its capacity, or change its batch, fails with TK_ERROR_SHAPE and leaves it as it was. */
TK_API tk_status tk_context_reset(tk_context* context);

#ifdef __cplusplus
}
#endif

#endif
