// TensorRT's interface for running engines, over tensorkiln, which is not affiliated with NVIDIA. It needs no Python.

#pragma once

#include "NvInferRuntimeCommon.h"
#include "tensorkiln/context.hpp"
#include "tensorkiln/runtime.hpp"
