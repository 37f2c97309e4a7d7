// The CUDA driver API, declared here and found at run time, so that neither building nor starting needs CUDA.

#pragma once

#include <array>
#include <string>
#include <vector>

#include "error.hpp"

namespace tk::cuda {

struct LaunchAttribute {
    int id;
    int padding;
    std::array<int, 16> value;
};

struct LaunchConfig {
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    void* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
};

struct KernelNodeParameters {
    void* function;
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    void** arguments;
    void** extra;
};

void* find_function(const char* name);
[[noreturn]] void report(const char* name, int code);

// Calling it throws if the driver reports a failure.
template <class... Parameters>
struct Call {
    const char* name;
    int (*unchecked)(Parameters...) = reinterpret_cast<int (*)(Parameters...)>(find_function(name));

    void operator()(Parameters... arguments) const {
        if (const int code = unchecked(arguments...); code != 0) report(name, code);
    }
};

// Handles and device addresses are all pointers here.
struct Driver {
    Call<int*> device_count{"cuDeviceGetCount"};
    Call<int*, int> device{"cuDeviceGet"};
    Call<char*, int, int> device_name{"cuDeviceGetName"};
    Call<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
    Call<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
    Call<void*> push_context{"cuCtxPushCurrent_v2"};
    Call<void**> pop_context{"cuCtxPopCurrent_v2"};
    Call<void**> current_context{"cuCtxGetCurrent"};
    Call<int*> current_device{"cuCtxGetDevice"};
    Call<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
    Call<void**, size_t> allocate{"cuMemAlloc_v2"};
    Call<void*> free{"cuMemFree_v2"};
    Call<void**, size_t, unsigned> allocate_on_host{"cuMemHostAlloc"};
    Call<void*> free_on_host{"cuMemFreeHost"};
    Call<void*, const void*, size_t, void*> copy_to_device{"cuMemcpyHtoDAsync_v2"};
    Call<void*, const void*, size_t, void*> copy_to_host{"cuMemcpyDtoHAsync_v2"};
    Call<void*, const void*, size_t, void*> copy_on_device{"cuMemcpyDtoDAsync_v2"};
    Call<void*, unsigned char, size_t, void*> fill{"cuMemsetD8Async"};
    Call<void**, const void*> load_module{"cuModuleLoadData"};
    Call<void*> unload_module{"cuModuleUnload"};
    Call<void**, void*, const char*> module_function{"cuModuleGetFunction"};
    Call<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
    Call<const LaunchConfig*, void*, void**, void**> launch{"cuLaunchKernelEx"};
    Call<void**, unsigned> create_stream{"cuStreamCreate"};
    Call<void*> destroy_stream{"cuStreamDestroy_v2"};
    Call<void*> synchronize{"cuStreamSynchronize"};
    Call<> synchronize_all{"cuCtxSynchronize"};
    Call<void*, int*> is_capturing{"cuStreamIsCapturing"};
    Call<void*, int> begin_capture{"cuStreamBeginCapture_v2"};
    Call<void*, void**> end_capture{"cuStreamEndCapture"};
    Call<void*, int*, void*, void*, void***, size_t*> capture_info{"cuStreamGetCaptureInfo_v2"};
    Call<void**, void*, uint64_t> instantiate_graph{"cuGraphInstantiateWithFlags"};
    Call<void*, void*, const KernelNodeParameters*> patch_graph{"cuGraphExecKernelNodeSetParams"};
    Call<void*, void*> launch_graph{"cuGraphLaunch"};
    Call<void*> destroy_replay{"cuGraphExecDestroy"};
    Call<void*> destroy_graph{"cuGraphDestroy"};
    Call<void**, unsigned> create_event{"cuEventCreate"};
    Call<void*> destroy_event{"cuEventDestroy_v2"};
    Call<void*, void*> record_event{"cuEventRecord"};
    Call<float*, void*, void*> elapsed_ms{"cuEventElapsedTime"};
};

struct Card {
    int ordinal, capability, shared_bytes;
    std::string name;
};

// All of these throw TK_ERROR_DEVICE, saying why, if there is no driver to use.
const Driver& driver();
int version();
void require_version(int64_t least);
std::vector<Card> cards();
// The GPU that this thread has made current through any library, or else the first.
int current_ordinal();

}  // namespace tk::cuda
