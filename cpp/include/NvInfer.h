// TensorRT's interface for building engines, over tensorkiln, which is not affiliated with NVIDIA.

#pragma once

#include "NvInferRuntime.h"
#include "tensorkiln/builder.hpp"
