// For programs that include this one of TensorRT's headers. tensorkiln is not affiliated with NVIDIA.

#pragma once

#include "NvInferRuntimeCommon.h"
