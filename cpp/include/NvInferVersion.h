// The version of TensorRT's interface that tensorkiln's headers present. tensorkiln is not affiliated with NVIDIA.

#pragma once

// All versions' spellings are always there. Before 10, a network has an implicit batch unless its flags say
// otherwise, and shapes are 32-bit. From 11 on, every network is strongly typed.
#ifndef TENSORKILN_TRT_MAJOR
#define TENSORKILN_TRT_MAJOR 10
#endif

#if TENSORKILN_TRT_MAJOR == 11
#define NV_TENSORRT_MINOR 1
#define NV_TENSORRT_PATCH 0
#elif TENSORKILN_TRT_MAJOR == 10
#define NV_TENSORRT_MINOR 13
#define NV_TENSORRT_PATCH 3
#elif TENSORKILN_TRT_MAJOR == 8
#define NV_TENSORRT_MINOR 6
#define NV_TENSORRT_PATCH 1
#elif TENSORKILN_TRT_MAJOR == 7
#define NV_TENSORRT_MINOR 2
#define NV_TENSORRT_PATCH 3
#else
#error "TENSORKILN_TRT_MAJOR must be 7, 8, 10 or 11."
#endif

#define NV_TENSORRT_MAJOR TENSORKILN_TRT_MAJOR
#define NV_TENSORRT_BUILD 0
