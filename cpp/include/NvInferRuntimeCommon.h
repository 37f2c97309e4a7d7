// TensorRT's basic types and plugin interfaces, over tensorkiln, which is not affiliated with NVIDIA.

#pragma once

#include "tensorkiln/plugin_host.hpp"
