// TensorRT's interface for running engines, over tensorkiln, which is not affiliated with NVIDIA.
// Only its refitter needs Python.

#pragma once

#include "NvInferRuntimeCommon.h"
#include "tensorkiln/context.hpp"
#include "tensorkiln/refitter.hpp"
#include "tensorkiln/runtime.hpp"
